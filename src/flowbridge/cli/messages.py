"""Makes events and dead letters of the messages that an inspector gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

from flowbridge import wire
from flowbridge.connectors.inspection import Place
from flowbridge.errors import InvalidEvent, NotAnEvent
from flowbridge.event import Event
from flowbridge.inbound.dead_letters import PREFIX
from flowbridge.inbound.reading import wrapper_of
from flowbridge.settings import Channel, Incoming

Read = Callable[[wire.Message], Event | InvalidEvent]


def reader_of(channel: Channel) -> Read:
    wrap = wrapper_of(channel.plain) if isinstance(channel, Incoming) and channel.plain else None

    def read(message: wire.Message) -> Event | InvalidEvent:
        try:
            try:
                return wire.decode(message)
            except NotAnEvent:
                if wrap is None:
                    raise
                return wrap(message, _digest(message))
        except InvalidEvent as error:
            return error

    return read


def _digest(message: wire.Message) -> str:
    """It leaves out the headers that a broker changes when a message is looked at."""
    headers = [header for header in message.headers if not header[0].startswith("x-")]
    place = getattr(message, "place", None)
    return blake2b(repr((place, headers, message.key, message.body)).encode(), digest_size=6).hexdigest()


@dataclass
class Letter:
    message: wire.Message
    event: Event | None
    facts: dict[str, str]
    """Its `dead-letter-*` headers, without that prefix."""

    @classmethod
    def of(cls, message: wire.Message, read: Read) -> "Letter":
        facts = {
            name.removeprefix(PREFIX): text_of(value)
            for name, value in message.headers
            if name.startswith(PREFIX)
        }
        event = read(message)
        return cls(message, event if isinstance(event, Event) else None, facts)

    @cached_property
    def id(self) -> str:
        return self.event.id if self.event else _digest(self.message)

    def belongs_to(self, place: Place) -> bool:
        """Several groups may share a dead-letter address."""
        found = self.facts.get("topic", place.address), self.facts.get("group", place.group)
        return found == (place.address, place.group)

    def original(self) -> wire.Message:
        message = self.message
        headers = [
            header for header in message.headers if not header[0].startswith((PREFIX, "x-delivery-count"))
        ]
        return wire.Message(headers, message.body, message.content_type, message.key)


def text_of(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else str(value)
