"""What `Bridge.health()` reports."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OutgoingHealth:
    connected: bool
    in_flight: int
    """Events that wait for the broker to confirm them."""
    oldest_unfinished: float | None
    """How many seconds the oldest of them has waited."""
    published: int
    error: str | None

    @property
    def ok(self) -> bool:
        return self.connected and self.error is None


@dataclass(frozen=True, kw_only=True)
class IncomingHealth:
    connected: bool
    consuming: bool
    handlers: int
    in_flight: int
    """Events that were received and are not finished."""
    oldest_unfinished: float | None
    """How many seconds ago the oldest of them was received."""
    lag: int | None
    """Events that wait at the broker for this consumer, as last seen."""
    handled: int
    retried: int
    dead_lettered: int
    unmatched: int
    error: str | None

    @property
    def ok(self) -> bool:
        """A channel with no handler is not read, and that is no fault."""
        return not self.handlers or (self.consuming and self.error is None)


@dataclass(frozen=True, kw_only=True)
class Health:
    running: bool
    incoming: dict[str, IncomingHealth]
    outgoing: dict[str, OutgoingHealth]

    @property
    def ok(self) -> bool:
        return (
            self.running
            and all(channel.ok for channel in self.incoming.values())
            and all(channel.ok for channel in self.outgoing.values())
        )
