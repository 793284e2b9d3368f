"""One connection to RabbitMQ. It does not recover: the bridge opens another, with all that hangs on it."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import aiormq
from aiormq.connection import TransportFactory
from yarl import URL

from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.connectors.security import Tls
from flowbridge.errors import BrokerError, SettingsError
from flowbridge.settings import MIB, BrokerUrl

_HEARTBEAT_SECONDS = 15
_FRAME_BUFFER = 1024  # aiormq's 10 would make it switch tasks every three messages


class _Client(aiormq.Connection):
    FRAME_BUFFER_SIZE = _FRAME_BUFFER


class _CoalescingWriter(asyncio.StreamWriter):
    """Sends what one turn of the loop wrote in one system call, where aiormq would make one a message."""

    def __init__(
        self, transport: asyncio.Transport, protocol: asyncio.Protocol, reader: asyncio.StreamReader
    ) -> None:
        super().__init__(transport, protocol, reader, asyncio.get_running_loop())
        self._unsent: list[bytes | bytearray | memoryview] = []

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(data)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            super().write(b"".join(unsent))

    async def drain(self) -> None:
        self._flush()
        await super().drain()

    def write_eof(self) -> None:
        self._flush()
        super().write_eof()


class Connection(TransportFactory):
    """Opens the socket itself, because pausing it is the only way to limit deliveries by bytes."""

    socket: asyncio.Transport

    def __init__(self, url: BrokerUrl, options: AmqpOptions) -> None:
        address, self._tls = _endpoint(url, options)
        self.client = _Client(address, transport_factory=self)

    async def create(self, url: URL, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader = asyncio.StreamReader(limit=MIB)
        self.socket, protocol = await asyncio.get_running_loop().create_connection(
            lambda: asyncio.StreamReaderProtocol(reader), str(url.host), url.port or 0, ssl=self._tls
        )
        return reader, _CoalescingWriter(self.socket, protocol, reader)

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        """Connects, and closes again if the block fails."""
        try:
            with lost_as_error():
                await self.client.connect()
                yield
        except BaseException:
            await self.close()
            raise

    async def channel(self, *, confirms: bool = False) -> aiormq.Channel:
        channel = await self.client.channel(publisher_confirms=confirms, frame_buffer_size=_FRAME_BUFFER)
        return cast(aiormq.Channel, channel)

    async def close(self) -> None:
        if not hasattr(self, "socket"):
            return
        try:
            with suppress(Exception), lost_as_error():
                async with asyncio.timeout(3):
                    await self.client.close()
        finally:
            self.socket.abort()


class lost_as_error:
    """aiormq reports some lost connections by raising CancelledError in tasks that nobody cancelled."""

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancellations = task, task.cancelling()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is asyncio.CancelledError and self._task.cancelling() <= self._cancellations:
            raise BrokerError("the connection was lost") from None


def parse_url(url: BrokerUrl) -> URL:
    try:
        address = URL(url.whole)
    except ValueError:
        address = URL()
    if not address.host:
        raise SettingsError(f"{url.redacted} needs one host and a numeric port, as in amqp://localhost:5672/")
    if unknown := set(address.query) - {"heartbeat", "name", "auth"}:
        raise SettingsError(f"an AMQP URL takes no {min(unknown)!r}: TLS is set in options.tls")
    return address


def _endpoint(url: BrokerUrl, options: AmqpOptions) -> tuple[URL, ssl.SSLContext | None]:
    address = parse_url(url)
    query = {"heartbeat": str(_HEARTBEAT_SECONDS), "name": "flowbridge", **address.query}
    username, password = options.login(url)
    encrypted, context = options.tls is not None or url.scheme == "amqps", None
    if options.security is not None:
        from faststream.rabbit.security import parse_security

        given = parse_security(options.secured(options.security))
        username, password = given.get("login", username), given.get("password", password)
        encrypted, context = encrypted or given["ssl"], given["ssl_context"]
        if "auth" in given:
            query["auth"] = given["auth"]
    if encrypted:
        address, context = address.with_scheme("amqps"), context or (options.tls or Tls()).context()
    return address.with_user(username).with_password(password).with_query(query), context
