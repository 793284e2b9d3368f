"""The bridge for code that runs on threads."""

import asyncio
import atexit
import os
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any, Self, TypeVar

from cloudevents.core.base import BaseCloudEvent

from flowbridge.bridge.background import background_loop
from flowbridge.bridge.signals import on_signals
from flowbridge.errors import FlowbridgeError, NotRunning
from flowbridge.health import Health
from flowbridge.settings import FLOW_IN

if TYPE_CHECKING:
    from flowbridge.bridge import Bridge

T = TypeVar("T")


class Blocking:
    """Each method waits for the bridge's method of the same name, and may be called from any thread.

    `start` runs the bridge on an event loop in a background thread. The rest also work on a bridge that was
    started with `async with`, as from a plain handler.
    """

    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = bridge
        self._own_loop = ExitStack()
        self._lock = Lock()

    def publish(self, event: BaseCloudEvent, *, channel: str | None = None) -> None:
        self._wait_for(partial(self._bridge.publish, event, channel=channel))

    def publish_many(self, events: Iterable[BaseCloudEvent], *, channel: str | None = None) -> None:
        # Read here: an iterable may block, or belong to this thread, as a database cursor does.
        self._wait_for(partial(self._bridge.publish_many, list(events), channel=channel))

    def deliver(self, event: BaseCloudEvent, *, channel: str = FLOW_IN) -> None:
        self._wait_for(partial(self._bridge.deliver, event, channel=channel))

    def health(self) -> Health:
        async def read() -> Health:
            return self._bridge.health()

        try:
            return self._wait_for(read)
        except NotRunning:
            return Health(running=False, incoming={}, outgoing={})

    def _wait_for(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        running = self._bridge._running
        if running is None or running.loop.is_closed():
            raise NotRunning("the bridge is not running: use it inside `with bridge.blocking:`")
        if running.process != os.getpid():
            raise NotRunning("the bridge was started before this process was forked: start it afterwards")
        if _current_loop() is running.loop:
            raise FlowbridgeError("a blocking call would stall the bridge's own loop: await the bridge here")
        return running.handoff.wait_for(call())

    def start(self) -> None:
        with self._lock, ExitStack() as stack:
            loop = stack.enter_context(background_loop(os.getpid()))
            asyncio.run_coroutine_threadsafe(self._bridge.start(), loop).result()
            self._own_loop.push(stack.pop_all())
        atexit.register(self.stop)  # the loop's thread is a daemon, which would be cut off

    def stop(self) -> None:
        with suppress(NotRunning):
            self._wait_for(self._bridge.stop)
        if self._bridge._running is None:  # else a handler has called, and has only begun the stop
            atexit.unregister(self.stop)
            with self._lock:
                self._own_loop.close()

    def run(self) -> None:
        """Runs until SIGTERM, SIGINT or `stop()`, then stops gracefully."""
        if self._bridge._running is None:
            self.start()
        loop = self._bridge._started().loop
        with on_signals(lambda: asyncio.run_coroutine_threadsafe(self._bridge.stop(), loop)):
            try:
                self._wait_for(self._bridge._stopped.wait)
            finally:
                self.stop()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _current_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
