"""One connection to RabbitMQ. It does not recover: the bridge opens another, with all that hangs on it."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, cast

import aiormq
from aiormq.connection import TransportFactory
from yarl import URL

from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.connectors.security import Tls
from flowbridge.errors import BrokerError, SettingsError
from flowbridge.settings import BrokerUrl

_HEARTBEAT_SECONDS = 15
_FRAME_BUFFER = 1024  # aiormq's 10 would make it switch tasks every three messages


class Connection(TransportFactory):
    """Opens the socket itself, because pausing it is the only way to limit deliveries by bytes."""

    socket: asyncio.Transport

    def __init__(self, url: BrokerUrl, options: AmqpOptions) -> None:
        address, self._tls = _endpoint(url, options)
        self.client = aiormq.Connection(address, transport_factory=self)

    async def create(self, url: URL, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(url.host, url.port, ssl=self._tls, limit=1024 * 1024)
        self.socket = cast(asyncio.Transport, writer.transport)
        return reader, writer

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


@contextmanager
def lost_as_error() -> Iterator[None]:
    """aiormq reports some lost connections by raising CancelledError in tasks that nobody cancelled."""
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        yield
    except asyncio.CancelledError:
        if task.cancelling() > cancellations:
            raise
        raise BrokerError("the connection was lost") from None


def parse_url(url: BrokerUrl) -> URL:
    try:
        address = URL(str(url))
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

        given = parse_security(options.security)
        username, password = given.get("login", username), given.get("password", password)
        encrypted, context = encrypted or given["ssl"], given["ssl_context"]
        if "auth" in given:
            query["auth"] = given["auth"]
    if encrypted:
        address, context = address.with_scheme("amqps"), context or (options.tls or Tls()).context()
    return address.with_user(username).with_password(password).with_query(query), context
