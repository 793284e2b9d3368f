"""The `flowbridge_harness` fixture, which pytest finds by entry point."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from importlib import import_module
from importlib.util import find_spec

import pytest

from flowbridge.bridge import Bridge
from flowbridge.testing.harness import Harness

# In its strict mode, pytest-asyncio runs only its own fixtures. Projects without it must still load this.
_fixture = import_module("pytest_asyncio" if find_spec("pytest_asyncio") else "pytest").fixture


@_fixture  # type: ignore[untyped-decorator]
async def flowbridge_harness() -> AsyncIterator[Callable[..., Awaitable[Harness]]]:
    """`await flowbridge_harness(bridge_or_profile)` runs it in memory until the test ends."""
    async with AsyncExitStack() as stack:

        async def start(
            bridge: Bridge | str | os.PathLike[str] | None = None, *, timeout: float = 5
        ) -> Harness:
            return await stack.enter_async_context(Harness(bridge, timeout=timeout))

        yield start


pytest.register_assert_rewrite("flowbridge.testing.contract")
