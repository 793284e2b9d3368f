"""Runs proton's protocol engine on an asyncio socket. It does not recover: the bridge opens another."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast
from urllib.parse import urlsplit
from uuid import uuid4

import cproton
import proton

from flowbridge.connectors.amqp1.options import Amqp1Options
from flowbridge.errors import BrokerError, SettingsError, describe
from flowbridge.settings import BrokerUrl

_MAX_SILENCE = 30  # seconds, with one tick in each
_MAX_FRAME = 128 * 1024
_ENDINGS = {
    cproton.PN_LINK_REMOTE_CLOSE,
    cproton.PN_LINK_REMOTE_DETACH,
    cproton.PN_SESSION_REMOTE_CLOSE,
    cproton.PN_CONNECTION_REMOTE_CLOSE,
    cproton.PN_TRANSPORT_ERROR,
}


def host_and_port(url: BrokerUrl, options: Amqp1Options) -> tuple[str, int]:
    with suppress(ValueError):
        place = urlsplit("//" + url.partition("://")[2].rpartition("@")[2])
        if place.hostname and "," not in place.netloc and not (place.path.strip("/") or place.query):
            return place.hostname, place.port or (5671 if options.tls else 5672)
    raise SettingsError(f"{url.redacted} needs one host and no path or query, as in amqp1://localhost:5672")


def explain(condition: Any) -> str:
    return (
        f"{condition.description or 'no reason given'} ({condition.name})" if condition else "no reason given"
    )


class Connection(asyncio.Protocol):
    socket: asyncio.Transport

    def __init__(self, host: str, username: str | None, password: str | None) -> None:
        self.on_input: Callable[[], object] = lambda: None
        self.error: str | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._silent_ticks = 0
        self._events: Any = proton.Collector()
        self._engine: Any = proton.Transport()
        self.amqp = proton.Connection()
        self.amqp.collect(self._events)
        self.amqp.container, self.amqp.hostname = f"flowbridge-{uuid4()}", host
        if username:
            self.amqp.user, self.amqp.password = username, password or ""
        sasl = self._engine.sasl()
        sasl.allowed_mechs("PLAIN" if username else "EXTERNAL ANONYMOUS")
        sasl.allow_insecure_mechs = True  # proton cannot see the TLS around it
        self._engine.idle_timeout, self._engine.max_frame_size = _MAX_SILENCE, _MAX_FRAME
        self._engine.bind(self.amqp)
        self.amqp.open()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(1, self._tick)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._fail(f"the connection was lost: {describe(error)}" if error else "the connection was lost")

    def data_received(self, data: bytes) -> None:
        self._silent_ticks, rest = 0, memoryview(data)
        while rest and (room := self._engine.capacity()) > 0:
            self._engine.push(rest[:room])
            rest = rest[room:]
        self.on_input()
        self.flush()
        self._changed.set()

    def flush(self) -> None:
        while not self.socket.is_closing() and (size := self._engine.pending()) > 0:
            self.socket.write(self._engine.peek(size))
            self._engine.pop(size)
        events = self._events._impl  # there are several for each message, and wrapping them is slow
        while event := cproton.pn_collector_peek(events):
            if cproton.pn_event_type(event) in _ENDINGS:
                self._ended(self._events.peek().context)
            cproton.pn_collector_pop(events)

    def _ended(self, part: Any) -> None:
        if isinstance(part, proton.Transport):
            self._fail(explain(part.condition))
        elif not part.state & part.LOCAL_CLOSED:
            self._fail(
                f"the broker closed the {type(part).__name__.lower()}: {explain(part.remote_condition)}"
            )

    def _fail(self, reason: str) -> None:
        self.error = self.error or reason
        self._changed.set()

    def _tick(self) -> None:
        """Sends heartbeats. Silence is counted here, as proton would blame the broker for a paused socket."""
        self._timer = self._loop.call_later(1, self._tick)
        self._silent_ticks += self.socket.is_reading()
        if self._silent_ticks > _MAX_SILENCE:
            self._fail(f"the broker was silent for {_MAX_SILENCE} s")
            self.socket.abort()
        elif self.amqp.state & self.amqp.REMOTE_ACTIVE:
            self._engine.idle_timeout = 0
            self._engine.tick(self._loop.time())
            self.flush()

    async def until(self, condition: Callable[[], object]) -> None:
        """Sends what is pending and waits for the broker. Raises if any part of the connection ends first."""
        self.flush()
        while not condition():
            if self.error:
                raise BrokerError(self.error)
            self._changed.clear()
            await self._changed.wait()

    async def begin(self) -> Any:
        session = self.amqp.session()
        session.open()
        await self.until(lambda: session.state & session.REMOTE_ACTIVE)
        return session

    async def end(self, session: Any) -> None:
        session.close()
        await self.until(lambda: session.state & session.REMOTE_CLOSED)

    async def attach(self, session: Any, address: str | None, *, sending: bool, kind: str = "") -> Any:
        """A link to or from an address, or with none a temporary queue. `kind` is a capability."""
        link = (session.sender if sending else session.receiver)(str(uuid4()))
        link.snd_settle_mode = link.SND_UNSETTLED
        ours, theirs = (link.target, link.remote_target) if sending else (link.source, link.remote_source)
        ours.address, ours.dynamic = address, address is None
        if kind:
            ours.capabilities.put_symbol(kind)
        link.open()
        # A refusal is an answer with no address, and then a detach that says why.
        await self.until(lambda: theirs.address and not self.error)
        return link

    async def close(self) -> None:
        """Waits for the broker's answer, which comes after it has read all that was sent before."""
        try:
            self.on_input = lambda: None
            self.socket.resume_reading()
            self.amqp.close()
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(3):
                    await self.until(lambda: self.amqp.state & self.amqp.REMOTE_CLOSED)
        finally:
            self._fail("the connection is closed")
            self.socket.abort()
            self._engine.unbind()
            self._events.release()


@asynccontextmanager
async def connecting(url: BrokerUrl, options: Amqp1Options) -> AsyncIterator[Connection]:
    """Connects, and closes again if the block fails."""
    (host, port), (username, password) = host_and_port(url, options), options.login(url)
    if password and not username:
        raise SettingsError("a password for AMQP 1.0 needs options.username, or a user in the URL")
    tls = options.tls.context() if options.tls else None
    _, connection = await asyncio.get_running_loop().create_connection(
        lambda: Connection(host, username, password), host, port, ssl=tls
    )
    try:
        await connection.until(lambda: connection.amqp.state & proton.Endpoint.REMOTE_ACTIVE)
        yield connection
    except BaseException:
        connection.socket.abort()
        await connection.close()
        raise
