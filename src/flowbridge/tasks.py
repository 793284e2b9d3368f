"""Starting and ending background tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_AGAIN_AFTER = 5.0


def start_later(coroutine: Coroutine[Any, Any, None], context: Context | None = None) -> asyncio.Task[None]:
    """A task that starts after this turn of the loop, even if the application has an eager task factory."""
    return asyncio.Task(coroutine, context=context)


async def cancel(*tasks: asyncio.Future[Any] | None) -> None:
    """Cancels tasks and waits until they have ended."""
    pending = [task for task in tasks if task is not None and not task.done()]
    while pending:  # client libraries sometimes swallow a cancellation
        for task in pending:
            task.cancel()
        _, rest = await asyncio.wait(pending, timeout=_CANCEL_AGAIN_AFTER)
        pending = list(rest)


async def until_one_ends(*jobs: Awaitable[Any]) -> None:
    """Runs jobs side by side, and ends as the first of them does. The others are cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
        errors = [task.exception() for task in tasks if not task.cancelled()]
    for error in filter(None, errors):
        raise error


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread`, but it also works at the program's exit, when there are no new threads."""
    try:
        call = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    except RuntimeError:
        return function(*arguments)
    return await call
