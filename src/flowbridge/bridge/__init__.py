"""The bridge between a workflow engine and its brokers."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Self, TypeVar

from cloudevents.core.base import BaseCloudEvent

from flowbridge.bridge.blocking import Blocking
from flowbridge.bridge.forwarding import add_forwards
from flowbridge.bridge.running import Extensions, Running, Wiring
from flowbridge.bridge.signals import on_signals
from flowbridge.correlation import CAUSE
from flowbridge.errors import FlowbridgeError, NotRunning, SettingsError, unknown_channel
from flowbridge.event import Event
from flowbridge.health import Health
from flowbridge.inbound.channel import IncomingChannel, require_group
from flowbridge.outbound.publisher import decorate
from flowbridge.outbound.router import Predicate
from flowbridge.settings import FLOW_IN, FLOW_OUT, Settings
from flowbridge.spi import (
    Codec,
    Decorator,
    EventPublisher,
    Formatter,
    Handler,
    Observer,
    Service,
    Subscription,
    Wrapper,
)
from flowbridge.tasks import until_one_ends

log = logging.getLogger("flowbridge")

H = TypeVar("H", bound=Handler)
D = TypeVar("D", bound=Decorator)


class Bridge:
    """Publishes an engine's events and feeds it those that arrive. Use it as `async with bridge:`.

    Keyword arguments are settings. They override `FLOWBRIDGE_*` variables.
    """

    def __init__(self, url: str | Settings | None = None, **settings: Any) -> None:
        if isinstance(url, Settings):
            if settings:
                raise SettingsError("give a Settings object or keyword settings, not both")
            self._wiring = Wiring(url)
        else:
            self._wiring = Wiring(Settings(**settings) if url is None else Settings(url=url, **settings))
        self._extensions = Extensions(self._wiring)
        add_forwards(self._wiring.incoming, self._wiring.outgoing, self._extensions.handlers, self._forward)
        self._running: Running | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._stopped = asyncio.Event()
        self._starting = asyncio.Lock()
        self.blocking = Blocking(self)
        """The same bridge for code on threads: `with bridge.blocking:`, `bridge.blocking.publish(event)`."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """A bridge from a TOML file. `FLOWBRIDGE_*` variables override the file, and arguments both."""
        return cls(Settings(path, **settings))

    @property
    def settings(self) -> Settings:
        return self._wiring.settings

    def __repr__(self) -> str:
        return f"Bridge({self.settings.url!r}, service={self.settings.service!r})"

    async def publish(self, event: BaseCloudEvent, *, channel: str | None = None) -> None:
        """Returns when the broker has the event, or raises. `channel` bypasses the router."""
        running = self._started()
        await running.on_its_loop(running.publisher.publish(event, channel, self._extensions.decorators))

    async def publish_many(
        self, events: Iterable[BaseCloudEvent], *, channel: str | None = None, prepared: bool = False
    ) -> None:
        """Publishes in order, pipelined. `PublishError.failures` lists the events that failed.

        With `prepared`, the events have been through `prepare` and are sent as they are.
        """
        running, decorators = self._started(), () if prepared else self._extensions.decorators
        await running.on_its_loop(running.publisher.publish_many(events, channel, decorators))

    def prepare(self, event: BaseCloudEvent, *, channel: str | None = None) -> tuple[Event, tuple[str, ...]]:
        """The event as it would be published from here and now, and its channels, to send it later."""
        prepared = decorate(event, self._extensions.decorators)
        return prepared, self._extensions.router.channels_for(prepared, channel)

    async def _forward(self, event: Event, key: bytes | None, channel: str) -> None:
        await self._started().publisher.forward(event, key, channel)

    def add_decorator(self, decorator: D) -> D:
        """Passes every outgoing event through a function, after correlation and before routing."""
        decorators = self._extensions.decorators
        has_codecs = bool(self._extensions.codecs.by_pattern)
        decorators.insert(-1 if has_codecs else len(decorators), decorator)  # the data is encoded last
        return decorator

    def add_route(self, predicate: Predicate, channel: str | Iterable[str]) -> None:
        """Sends the events that satisfy a function to a channel, or several. The first match wins."""
        channels = [channel] if isinstance(channel, str) else list(channel)
        if not channels or not callable(predicate) or iscoroutinefunction(predicate):
            raise TypeError("a route is a plain function that takes an event, and at least one channel")
        self._extensions.router.add(predicate, channels)

    def add_codec(self, codec: Codec, *media_types: str) -> None:
        """Has a codec write and read the data of these media types or globs."""
        codecs = self._extensions.codecs
        if media_types and not codecs.by_pattern:
            self._extensions.decorators.append(codecs.encode)
        codecs.add(codec, media_types)

    def set_wrapper(self, wrapper: Wrapper, *, channel: str = FLOW_IN) -> None:
        """Has `wrapper(message, id)` make events of the channel's messages that are not CloudEvents."""
        self._before_the_start("set a wrapper")
        if channel not in self._wiring.incoming:
            raise unknown_channel("incoming", channel, self._wiring.incoming)
        self._extensions.wrappers[channel] = wrapper

    def set_formatter(self, formatter: Formatter, *, channel: str = FLOW_OUT) -> None:
        """Has `formatter(event)` make the channel's messages, in place of the CloudEvents binding."""
        self._before_the_start("set a formatter")
        self._extensions.router.require(channel)
        self._extensions.formatters[channel] = formatter

    def set_observer(self, observer: Observer) -> None:
        """Has an observer surround each publish and each call of a handler."""
        self._before_the_start("instrument it")
        if self.is_observed:
            raise FlowbridgeError("the bridge is instrumented already")
        self._extensions.observer = observer

    @property
    def is_observed(self) -> bool:
        return self._extensions.observer is not None

    def _before_the_start(self, what: str) -> None:
        if self._running:
            raise FlowbridgeError(f"{what} before the bridge starts")

    def add_publisher(self, publisher: EventPublisher, *, channel: str | None = None) -> None:
        """Also gives a publisher each event of one channel, or of all, once the broker has it."""
        if not isinstance(publisher, EventPublisher):
            raise TypeError(f"{publisher!r} is not an EventPublisher: it needs async `publish` and `close`")
        publishers = self._extensions.publishers
        if channel is not None and channel not in publishers:
            raise unknown_channel("outgoing", channel, publishers)
        for name in [channel] if channel else publishers:
            publishers[name].append(publisher)

    def replace_publisher(self, publisher: EventPublisher, *, channel: str | None = None) -> None:
        """Gives a publisher the events of one channel, or of all, in place of the broker."""
        self._before_the_start("replace a publisher")
        self.add_publisher(publisher, channel=channel)
        self._extensions.replaced.update([channel] if channel else self._extensions.publishers)

    def add_service(self, service: Service, *, is_busy: Callable[[], object] = bool) -> None:
        """Runs an async context manager, made anew at each start, for as long as the bridge runs.

        The test harness waits while it `is_busy`.
        """
        self._before_the_start("add a store, a codec or another service")
        self._extensions.services.append((service, is_busy))

    def on(self, type: str | None = None, *, channel: str = FLOW_IN) -> Callable[[H], H]:
        """A decorator that subscribes a handler to a type, a glob, or all events."""
        if callable(type):
            raise TypeError("write @bridge.on() with its parentheses")

        def register(handler: H) -> H:
            self.subscribe(handler, type, channel=channel)
            return handler

        return register

    def subscribe(self, handler: Handler, type: str | None = None, *, channel: str = FLOW_IN) -> Subscription:
        """Calls the handler for a type, a glob, or all events, until the subscription is cancelled."""
        handlers = self._extensions.handlers
        if channel not in handlers:
            raise unknown_channel("incoming", channel, handlers)
        if self._running:
            require_group(channel, self._wiring.incoming[channel])
        return handlers[channel].add(handler, type)

    def subscriptions(self, channel: str = FLOW_IN) -> list[Subscription]:
        """Those that are not cancelled, in the order that they were made."""
        return [*self._extensions.handlers[channel]]

    async def deliver(self, event: BaseCloudEvent, *, channel: str = FLOW_IN) -> None:
        """Takes an event from your own source. Returns once it is handled or dead-lettered."""
        await self._started().on_its_loop(self._incoming(channel).deliver(Event.of(event)))

    async def dead_letter(self, event: BaseCloudEvent, error: Exception, *, channel: str = FLOW_IN) -> None:
        """Sends an event that was acknowledged, and turned out to be of no use, to the dead letters."""
        await self._started().on_its_loop(self._incoming(channel).dead_letter(Event.of(event), error))

    def _incoming(self, name: str) -> IncomingChannel:
        channels = self._started().incoming
        if name not in channels:
            raise unknown_channel("incoming", name, channels)
        return channels[name]

    def health(self) -> Health:
        """The state of each channel. It does no I/O."""
        return self._running.health() if self._running else Health(running=False, incoming={}, outgoing={})

    def _started(self) -> Running:
        if self._running is None or not self._running.publishing:
            raise NotRunning(
                "the bridge is not running: use it inside `async with bridge:`, or after `start()`"
            )
        return self._running

    async def start(self) -> None:
        """Connects, creates missing topology and begins to consume, or raises and names what is wrong."""
        if self._running:
            raise FlowbridgeError("the bridge is already running")
        running = self._running = Running(self._wiring, self._extensions)
        self._stopped, self._starting = asyncio.Event(), asyncio.Lock()  # this may be another event loop
        try:
            async with self._starting:
                await running.start()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Stops fetching, finishes running handlers, flushes publishes and closes. Safe to call again."""
        if self._running is None:
            return
        await self._running.on_its_loop(self._request_stop(self._running))

    async def _request_stop(self, running: Running) -> None:
        if running is not self._running:
            return
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._stop(running), name="flowbridge stop")
        # A handler that waited for the stop would be waiting for itself.
        if not any(channel.dispatcher.workers.handling(CAUSE.get()) for channel in running.incoming.values()):
            await asyncio.shield(self._stopping)

    async def _stop(self, running: Running) -> None:
        try:
            async with self._starting:
                await running.stop()
        finally:
            self._running = self._stopping = None
            self._stopped.set()

    async def close(self) -> None:
        """`stop`, by the name that `EventPublisher` gives it."""
        await self.stop()

    async def run(self) -> None:
        """Runs until SIGTERM, SIGINT, `stop()` or cancellation, then stops gracefully."""
        signalled = asyncio.Event()
        with on_signals(partial(asyncio.get_running_loop().call_soon_threadsafe, signalled.set)):
            try:
                if self._running is None:
                    await self.start()
                log.info("running on %s", self.settings.url.redacted)
                await until_one_ends(signalled.wait(), self._stopped.wait())
            finally:
                await self.stop()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
