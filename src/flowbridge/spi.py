"""What an engine needs from the bridge. `Bridge` satisfies both protocols."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from flowbridge.event import Event

Handler = Callable[[Event], object]
"""A coroutine function, or a plain one, which runs in a thread. Returning acknowledges the event."""

Decorator = Callable[[Event], Event]
"""Enriches an outgoing event, usually by returning `event.replace(...)`."""

Service = Callable[[], AbstractAsyncContextManager[object]]
"""Entered once the bridge can publish and before it consumes; left after its last handler has returned."""


@runtime_checkable
class EventPublisher(Protocol):
    async def publish(self, event: Event, /) -> None:
        """Returns once the event is safely on its way, or raises."""

    async def close(self) -> None:
        """Finishes what was published and lets go of resources."""


class Subscription(Protocol):
    def cancel(self) -> None:
        """Starts the handler no more. A call that is running finishes."""


@runtime_checkable
class EventConsumer(Protocol):
    def subscribe(self, handler: Handler, type: str | None = None) -> Subscription:
        """Calls the handler for events of a type or glob, or for all. It may be called at any time."""
