"""What an engine needs from the bridge. `Bridge` satisfies both protocols."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from flowbridge.event import Event
from flowbridge.event.typed import Reader
from flowbridge.wire import Message

Handler = Callable[[Event], object]
"""A coroutine function, or a plain one, which runs in a thread. Returning acknowledges the event."""

Decorator = Callable[[Event], Event]
"""Enriches an outgoing event, usually by returning `event.replace(...)`."""

Wrapper = Callable[[Message, str], Event]
"""Makes an event of a message that is not one. The string is an id that is the same on redelivery."""

Formatter = Callable[[Event], Message]
"""Writes an event in a format of your own."""

Service = Callable[[], AbstractAsyncContextManager[object]]
"""Entered once the bridge can publish and before it consumes; left after its last handler has returned."""


@runtime_checkable
class EventPublisher(Protocol):
    async def publish(self, event: Event, /) -> None:
        """Returns once the event is safely on its way, or raises."""

    async def close(self) -> None:
        """Finishes what was published and lets go of resources."""


class Codec(Protocol):
    """Turns data into the bytes of a media type, and back."""

    def write(self, event: Event, /) -> bytes: ...

    async def reader(self, body: bytes, /) -> Reader:
        """The function that reads this body. It may fetch a schema first, and raise `RetryLater`."""


class Observer(Protocol):
    """Surrounds each publish and each call of a handler, as `flowbridge.telemetry` does."""

    def publishing(self) -> AbstractContextManager[Callable[[Collection[str], Event | None], None]]:
        """It gives a function that is told the channels, and the event if there is only one."""

    def handling(self, channel: str, event: Event, message: Message) -> AbstractContextManager[None]: ...


class Subscription(Protocol):
    type: str
    data_type: Any
    """The `T` of a handler that takes an `Event[T]`, or None."""

    def cancel(self) -> None:
        """Starts the handler no more. A call that is running finishes."""


@runtime_checkable
class EventConsumer(Protocol):
    def subscribe(self, handler: Handler, type: str | None = None) -> Subscription:
        """Calls the handler for events of a type or glob, or for all. It may be called at any time."""
