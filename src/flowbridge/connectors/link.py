"""Finds the connector for a URL, and watches over its connection."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from contextlib import nullcontext
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import TypeVar

from pydantic import ValidationError

from flowbridge.connectors.protocol import Connector
from flowbridge.errors import BrokerError, FlowbridgeError, SettingsError, describe, needs_extra, suggest
from flowbridge.settings import BrokerUrl, Channel
from flowbridge.settings.validation import explain
from flowbridge.tasks import cancel

T = TypeVar("T")

_PING_INTERVAL = 1.0
_PING_TIMEOUT = 5.0
_CLOSE_TIMEOUT = 5.0

log = logging.getLogger("flowbridge")


@cache
def _installed() -> EntryPoints:
    return entry_points(group="flowbridge.connectors")


def make_connector(name: str, channel: Channel) -> Connector:
    """Loads the connector that the channel's URL names, and has it check its options."""
    scheme = channel.url.scheme
    if scheme not in _installed().names:
        advice = suggest(scheme, _installed().names)
        raise SettingsError(
            f"channel {name!r}: no connector is installed for the scheme {scheme!r}. {advice}"
        )
    entry = _installed()[scheme]
    with needs_extra(scheme) if entry.module.startswith("flowbridge.") else nullcontext():
        connector: type[Connector] = entry.load()
    try:
        return connector(channel.url, connector.Options.model_validate(channel.options))
    except ValidationError as error:
        raise explain(error, f"wrong {scheme} options for channel {name!r}") from None


class Link:
    """A connector, with a time limit on its calls and the latest word on whether its broker answers."""

    def __init__(self, connector: Connector, url: BrokerUrl, timeout: float) -> None:
        self.connector = connector
        self.error: str | None = None
        self._url = url
        self._timeout = timeout
        self._watcher: asyncio.Task[None] | None = None

    async def attempt(self, what: str, call: Awaitable[T], timeout: float | None = None) -> T:
        """Awaits a call to the connector. Whatever goes wrong becomes a `BrokerError` that says where."""
        timeout = timeout or self._timeout
        try:
            async with asyncio.timeout(timeout):
                return await call
        except SettingsError:
            raise
        except Exception as error:
            cause = f"no answer in {timeout:g} s" if type(error) is TimeoutError else describe(error)
            raise BrokerError(f"cannot {what} {self._url.redacted}: {cause}") from error

    async def release(self, what: str, closing: Awaitable[None]) -> None:
        """Awaits a `close`. A broker that is away must not keep the rest from closing."""
        try:
            await self.attempt(f"close {what} on", closing, _CLOSE_TIMEOUT)
        except BrokerError as error:
            log.warning("%s", error)

    async def connect(self) -> None:
        try:
            await self.attempt("connect to", self.connector.ping())
        except BrokerError as error:
            advice = "Check that the broker is up, and the URL, login and TLS options."
            raise BrokerError(f"{str(error).rstrip('.')}. {advice}") from error.__cause__
        self._watcher = asyncio.create_task(self._watch(), name="flowbridge ping")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_INTERVAL)
            try:
                await self.attempt("reach", self.connector.ping(), _PING_TIMEOUT)
            except FlowbridgeError as error:
                if self.error is None:
                    log.warning("%s", error)
                self.error = str(error)
            else:
                if self.error is not None:
                    log.info("%s answers again", self._url.redacted)
                self.error = None

    async def close(self) -> None:
        await cancel(self._watcher)
        await self.release("the connection", self.connector.close())


async def all_or_name_each(steps: Iterable[Awaitable[None]]) -> None:
    """One start-up names everything that is missing, not only the first."""
    errors = [error for error in await asyncio.gather(*steps, return_exceptions=True) if error is not None]
    if len(errors) > 1 and all(isinstance(error, BrokerError) for error in errors):
        raise BrokerError("\n".join(dict.fromkeys(map(str, errors)))) from errors[0]
    if errors:
        raise next((error for error in errors if not isinstance(error, BrokerError)), errors[0])
