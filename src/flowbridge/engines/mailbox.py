"""The events that an instance was sent and has not read yet."""

from typing import Any, Self

from flowbridge import wire
from flowbridge.engines.emitter import stable_id
from flowbridge.event import Event
from flowbridge.patterns import matches

_REMEMBERED = 10_000


def identity(event: Event) -> str:
    """The same for an event and its duplicates."""
    return stable_id(event.source, event.id)


class Mailbox:
    """Takes each (source, id) once, and keeps it until a wait asks for its type."""

    def __init__(self) -> None:
        self.unread: dict[str, Event] = {}
        self._read: dict[str, None] = {}

    def __contains__(self, event: Event) -> bool:
        key = identity(event)
        return key in self.unread or key in self._read

    def has_read(self, event: Event) -> bool:
        return identity(event) in self._read

    def add(self, event: Event) -> None:
        if (key := identity(event)) not in self._read:
            self.unread.setdefault(key, event)

    def peek(self, types: tuple[str, ...]) -> Event | None:
        """The oldest unread event of these types or globs, or of any type if there are none."""
        return next((each for each in self.unread.values() if not types or matches(each.type, types)), None)

    def take(self, types: tuple[str, ...]) -> Event | None:
        if event := self.peek(types):
            self.mark_read(event)
        return event

    def mark_read(self, event: Event) -> None:
        key = identity(event)
        self.unread.pop(key, None)
        self._read[key] = None

    def dump(self) -> dict[str, Any]:
        """A stored format. Only so many events are remembered, so that an endless instance stays small."""
        unread = [wire.to_json(event) for event in self.unread.values()]
        return {"unread": unread, "read": list(self._read)[-_REMEMBERED:]}

    @classmethod
    def load(cls, dumped: dict[str, Any]) -> Self:
        mailbox = cls()
        mailbox._read = dict.fromkeys(dumped["read"])
        for document in dumped["unread"]:
            mailbox.add(wire.from_json(document))
        return mailbox
