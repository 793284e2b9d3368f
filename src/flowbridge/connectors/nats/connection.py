"""One connection to NATS. It does not recover: the bridge opens another."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from faststream.nats import NatsBroker
from faststream.nats.security import NatsCredentials, NatsSecurity, NatsToken, NatsUserPassword
from faststream.security import BaseSecurity
from nats.aio.client import Client
from nats.errors import NoServersError
from nats.js import JetStreamContext
from pydantic import Field

from flowbridge.connectors.security import SecurityOptions, read_secret
from flowbridge.errors import BrokerError, SettingsError, describe
from flowbridge.settings import BrokerUrl, Count

T = TypeVar("T")

_PING_SECONDS = 5
_CLOSE_TIMEOUT = 3


class NatsOptions(SecurityOptions):
    declare: bool = True
    replicas: Count | None = None
    retention_days: float = Field(default=7, ge=0, allow_inf_nan=False)
    session_timeout: float = Field(default=10, ge=2)
    token_file: Path | None = None
    credentials_file: Path | None = None

    def security_for(self, url: BrokerUrl) -> BaseSecurity:
        username, password = self.login(url)
        if self.credentials_file:
            return NatsCredentials.from_raw(read_secret(self.credentials_file) + "\n")
        if self.token_file:
            return NatsToken(read_secret(self.token_file))
        if username and password:
            return NatsUserPassword(username, password)
        token = username or password  # by NATS's custom, a login of one word
        return NatsToken(token) if token else NatsSecurity()


def servers_of(url: BrokerUrl) -> list[str]:
    if not all(url.hosts.split(",")) or not url.rstrip("/").endswith(url.hosts):
        raise SettingsError(f"{url.redacted} needs hosts and nothing after them, as in nats://localhost:4222")
    return [f"nats://{host}" for host in url.hosts.split(",")]


class Connection:
    client: Client
    jetstream: JetStreamContext

    def __init__(self, url: BrokerUrl, options: NatsOptions) -> None:
        self.options = options
        self._url = url

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[Self]:
        """Connects to any of the servers, and closes again if the block fails."""
        *others, last = random.sample(servers := servers_of(self._url), len(servers))
        for server in others:
            with suppress(BrokerError, OSError):
                await self._connect(server)
                break
        else:
            await self._connect(last)
        try:
            yield self
        except BaseException:
            await self.close()
            raise

    async def _connect(self, server: str) -> None:
        lost = self._lost = asyncio.get_running_loop().create_future()

        async def on_error(error: Exception | None = None) -> None:
            if not lost.done():
                lost.set_result(describe(error) if error else "the connection was lost")

        broker = NatsBroker(
            server,
            name="flowbridge",
            security=self.options.secured(self.options.security or self.options.security_for(self._url)),
            allow_reconnect=False,
            max_reconnect_attempts=1,  # these two hold for the first connection too
            reconnect_time_wait=0,
            ping_interval=_PING_SECONDS,
            error_cb=on_error,  # a refused permission comes only this way
            closed_cb=on_error,
            logger=None,
        )
        try:
            self.client = await broker.connect()
        except NoServersError:
            await self.until_lost()  # which knows why
        self.jetstream = self.client.jetstream()

    async def until_lost(self) -> None:
        raise BrokerError(await asyncio.shield(self._lost))

    async def unless_lost(self, call: Awaitable[T]) -> T:
        """On a connection that is gone, the client would wait for an answer until its time is up."""
        answer = asyncio.ensure_future(call)
        try:
            await asyncio.wait([answer, self._lost], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise BrokerError(self._lost.result())
            return answer.result()
        finally:
            answer.cancel()

    async def close(self) -> None:
        with suppress(Exception):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self.client.close()
