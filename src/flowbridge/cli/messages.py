"""Makes events and dead letters of the messages that an inspector gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from flowbridge import wire
from flowbridge.connectors.inspection import Place, Seen
from flowbridge.errors import InvalidEvent, NotAnEvent
from flowbridge.event import Event
from flowbridge.inbound.dead_letters import PREFIX
from flowbridge.inbound.message_ids import BROKERS_HEADERS, ID_HEADER, message_id
from flowbridge.inbound.reading import wrapper_of
from flowbridge.settings import Channel, Incoming

Read = Callable[[Seen], Event | InvalidEvent]


def reader_of(channel: Channel) -> Read:
    wrap = wrapper_of(channel.plain) if isinstance(channel, Incoming) and channel.plain else None

    def read(message: Seen) -> Event | InvalidEvent:
        try:
            try:
                return wire.decode(message)
            except NotAnEvent:
                if wrap is None:
                    raise
                return wrap(message, message_id(message, channel.address, message.origin))
        except InvalidEvent as error:
            return error

    return read


@dataclass
class Letter:
    message: Seen
    event: Event | None
    facts: dict[str, str]
    """Its `dead-letter-*` headers, without that prefix."""
    key: str | None

    @classmethod
    def of(cls, message: Seen, read: Read, instance_attribute: str) -> "Letter":
        facts = {
            name.removeprefix(PREFIX): text_of(value)
            for name, value in message.headers
            if name.startswith(PREFIX)
        }
        event = found if isinstance(found := read(message), Event) else None
        key = message.key or (event and wire.key_of(event, instance_attribute))
        return cls(message, event, facts, text_of(key) if key else None)

    @property
    def keys(self) -> set[str]:
        """Its key and subject, and the business key in a key of the form `<workflow>:<business key>`."""
        subject = self.event.subject if self.event else None
        return set(filter(None, [self.key, (self.key or "").partition(":")[2], subject]))

    @cached_property
    def id(self) -> str:
        return self.event.id if self.event else message_id(self.message, "", self.message.origin)

    def belongs_to(self, place: Place) -> bool:
        """Several groups may share a dead-letter address."""
        found = self.facts.get("topic", place.address), self.facts.get("group", place.group)
        return found == (place.address, place.group)

    def original(self) -> wire.Message:
        message = self.message
        added = PREFIX, *BROKERS_HEADERS
        headers = [pair for pair in message.headers if pair[0] == ID_HEADER or not pair[0].startswith(added)]
        return wire.Message(headers, message.body, message.content_type, message.key)


def text_of(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else str(value)
