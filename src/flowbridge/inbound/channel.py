"""An incoming channel: subscribed while it has handlers, and subscribed again after any fault."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from flowbridge import wire
from flowbridge.backoff import backoff
from flowbridge.codecs import Codecs
from flowbridge.connectors import Delivery, Feed, Source, Window
from flowbridge.connectors.link import Link, all_or_name_each
from flowbridge.correlation import CAUSE
from flowbridge.errors import FlowbridgeError, NotRunning, SettingsError, describe
from flowbridge.event import Event
from flowbridge.health import IncomingHealth
from flowbridge.inbound.dead_letters import DeadLetters
from flowbridge.inbound.dispatcher import Dispatcher
from flowbridge.inbound.handlers import Handlers
from flowbridge.inbound.reading import reader_for
from flowbridge.settings import Incoming
from flowbridge.spi import Observer, Wrapper
from flowbridge.tasks import cancel

_LINGER = 2.0  # handlers that come and go must not rebalance the group each time
_PROBATION = 2.0  # a feed that breaks at once, again and again, must not look healthy in between

log = logging.getLogger("flowbridge")


def require_group(name: str, settings: Incoming) -> str:
    if settings.group is None:
        raise SettingsError(
            f"the channel {name!r} needs a consumer group on a real broker: set `service`, or its `group`"
        )
    return settings.group


class IncomingChannel:
    def __init__(
        self,
        name: str,
        settings: Incoming,
        handlers: Handlers,
        link: Link,
        instance_attribute: str,
        wrapper: Wrapper | None,
        codecs: Codecs,
        observer: Observer | None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._handlers = handlers
        self._link = link
        self._instance_attribute = instance_attribute
        self._dead_letters = DeadLetters(name, settings, link)
        self.dispatcher = Dispatcher(
            name,
            settings,
            handlers,
            self._dead_letters,
            instance_attribute,
            reader_for(name, settings, wrapper),
            codecs,
            observer,
        )
        self._feed: Feed | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._subscribing = self._stopping = False
        self._failures = 0
        self._error: str | None = None

    async def open(self) -> None:
        """Subscribes if there is a handler, so that start-up fails on what is wrong. Nothing is read yet."""
        if self._handlers.count:
            await self._subscribe()

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._handlers.on_change = lambda: loop.call_soon_threadsafe(self._handlers_changed)
        self._supervisor = loop.create_task(self._supervise(), name=f"flowbridge {self._name}")

    def _handlers_changed(self) -> None:
        self._changed.set()
        self.dispatcher.workers.hire()

    async def _subscribe(self) -> None:
        self._subscribing = True
        try:
            await all_or_name_each([self._open_feed(), self._dead_letters.outlet.open()])
        finally:
            self._subscribing = False

    async def _open_feed(self) -> None:
        settings = self._settings
        source = Source(
            address=settings.address,
            group=require_group(self._name, settings),
            concurrency=settings.concurrency,
            max_in_flight=settings.max_in_flight,
            max_in_flight_bytes=settings.max_in_flight_bytes,
            recall_timeout=settings.stop_timeout,
        )
        subscribing = self._link.connector.subscribe(source, self.dispatcher)
        self._feed = await self._link.attempt(f"read {source.address!r} for {self._name!r} from", subscribing)

    async def _supervise(self) -> None:
        while not self._stopping:
            if not self._handlers.count and self._feed is None:
                await self._wait_for_change(None)
                continue
            try:
                if self._feed is None:
                    await self._subscribe()
                await self._consume()
            except Exception as error:
                self._failures += 1
                self._error = describe(error)
                log.warning(
                    "the channel %r is not consuming, and will try again: %s", self._name, self._error
                )
            await self._unsubscribe()
            if self._failures and not self._stopping:
                await self._wait_for_change(backoff(self._failures))

    async def _consume(self) -> None:
        """Returns when the feed should end, and raises if it breaks."""
        assert self._feed
        running = asyncio.create_task(self._feed.run(), name=f"flowbridge {self._name} feed")
        running.add_done_callback(lambda _: self._changed.set())
        recovery = asyncio.get_running_loop().call_later(_PROBATION, self._recovered)
        try:
            while not (running.done() or self._stopping):
                changed = await self._wait_for_change(None if self._handlers.count else _LINGER)
                if not changed and not self._handlers.count:
                    break
        finally:
            recovery.cancel()
            await cancel(running)
        if not running.cancelled():
            running.result()

    def _recovered(self) -> None:
        if self._failures:
            log.info("the channel %r is consuming again", self._name)
        self._failures, self._error = 0, None

    async def _wait_for_change(self, timeout: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()
            self._changed.clear()
            return True
        return False

    async def _unsubscribe(self) -> None:
        feed, self._feed = self._feed, None
        await self.dispatcher.recall()
        if feed is not None:
            await self._link.release(f"the channel {self._name!r}", feed.close())

    async def deliver(self, event: Event) -> None:
        if not self._handlers.count:
            raise FlowbridgeError(f"the channel {self._name!r} has no handler to deliver to")
        finished = asyncio.get_running_loop().create_future()
        delivery = self._as_delivery(event, finished.set_result)
        caller = self.dispatcher.workers.handling(CAUSE.get())
        if caller is not None and delivery.key is not None and caller.key == delivery.key:
            raise FlowbridgeError(
                "a handler cannot deliver an event of its own key, which would wait for it: publish it"
            )
        while not finished.done():  # a recall forgets it, and no broker will bring it back
            if self._stopping:
                raise NotRunning(f"the bridge stopped before {event!r} was handled")
            self.dispatcher.receive([delivery])
            await asyncio.wait(
                [finished, self.dispatcher.workers.recalled], return_when=asyncio.FIRST_COMPLETED
            )

    async def dead_letter(self, event: Event, error: BaseException) -> None:
        require_group(self._name, self._settings)
        await self.dispatcher.dead_letter(self._as_delivery(event, lambda _: None), error, attempts=1)

    def _as_delivery(self, event: Event, on_finish: Callable[[int], object]) -> Delivery:
        message = wire.encode(event, "binary", self._link.connector.binding, self._instance_attribute)
        window = Window(on_finish)
        window.admit(0, message.weigh())
        return Delivery(
            message.headers, message.body, message.content_type, message.key, window=window, position=0
        )

    def health(self) -> IncomingHealth:
        dispatcher = self.dispatcher
        in_flight, oldest = dispatcher.workers.unfinished()
        error = self._link.error or self._error
        waits = (job.waits_for for job in dispatcher.workers.heads())
        subscribed = self._feed is not None and self._feed.active and not self._stopping
        return IncomingHealth(
            connected=self._link.error is None and not self._stopping,
            consuming=bool(subscribed and self._handlers.count and error is None),
            handlers=self._handlers.count,
            in_flight=in_flight,
            oldest_unfinished=oldest,
            lag=self._feed.lag if self._feed else None,
            handled=dispatcher.handled,
            retried=dispatcher.retried,
            dead_lettered=dispatcher.dead_lettered,
            unmatched=dispatcher.unmatched,
            error=error or dispatcher.dead_letter_error or next(filter(None, waits), None),
        )

    async def stop(self) -> None:
        """Stops fetching, lets running handlers finish, and settles."""
        self._stopping = True
        self._handlers.on_change = None
        self._changed.set()
        if self._subscribing:
            await cancel(self._supervisor)
        elif self._supervisor:
            await asyncio.wait([self._supervisor])
        await self._unsubscribe()
        await self._dead_letters.outlet.close()
        self.dispatcher.close()
