"""The connector contract. `flowbridge.testing.contract` holds the tests that a connector must pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from flowbridge.connectors.window import Window
from flowbridge.settings import BrokerUrl, Table
from flowbridge.wire import Binding, Message


class Delivery(Message, gc=False, kw_only=True):
    """A received message, and its place in the window that waits for it."""

    window: Window
    position: int
    doomed: str | None = None
    """Why the broker is about to discard it. It then goes straight to the dead letters."""

    def acknowledge(self) -> None:
        self.window.finish(self.position)

    def origin(self) -> Mapping[str, str]:
        """What a dead letter should say about where it came from, as `dead-letter-<name>` headers."""
        return {}

    def told_apart(self, origin: dict[str, str]) -> dict[str, str]:
        """For brokers with no offsets: two messages that are alike in every byte must not get one id."""
        return (
            origin if "message-id" in origin else origin | {"delivery": f"{self.window.name}:{self.position}"}
        )


@dataclass(frozen=True, kw_only=True)
class Source:
    """What to read, as whom, and how much may be unacknowledged."""

    address: str
    group: str
    concurrency: int
    max_in_flight: int
    max_in_flight_bytes: int
    recall_timeout: float
    """The longest that `Receiver.recall` waits for running handlers."""


class Receiver(Protocol):
    """The bridge's end of a feed."""

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Takes messages in the broker's order. They are acknowledged later, in any order."""

    async def recall(self) -> None:
        """Lets running handlers finish, and forgets every other delivery without acknowledging it."""


class Feed(Protocol):
    """One membership of a group. When it ends, the bridge closes it and subscribes again."""

    @property
    def active(self) -> bool:
        """Whether it is a member of its group right now."""

    @property
    def lag(self) -> int | None:
        """How many messages wait for it at the broker, as last seen, or None if it cannot tell."""

    async def run(self) -> None:
        """Passes messages to the receiver, and settles acknowledgements, until it is cancelled.

        It raises when it is broken, and returns to ask for a fresh start. After that it passes no more.
        """

    async def close(self) -> None:
        """Settles what was acknowledged and leaves the group, which gets the rest again."""


class NotSentYet(Exception):
    """Not a failure: the sender gave the message back, so that other callers get their turn."""


class Sender(Protocol):
    max_sends: int
    """How many calls of `send` may be under way. They must reach the broker in the order of the calls."""

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        """Returns, by index, the errors of the messages that the broker does not now hold durably.

        `MessageRefused` is final. `NotSentYet`, which needs a `max_sends` of 1, puts a message first in the
        next call. After any other error, returned or raised, the bridge closes this sender and sends those
        messages again through a new one. The bridge keeps the deadlines.
        """

    async def close(self) -> None: ...


class Connector(Protocol):
    """Registered under its URL scheme in the entry-point group `flowbridge.connectors`."""

    Options: ClassVar[type[Table]]
    binding: ClassVar[Binding]

    def __init__(self, url: BrokerUrl, options: Any) -> None:
        """Does no I/O."""

    async def ping(self) -> None:
        """Connects if need be, and raises unless the broker answers. It is called first, then regularly."""

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> Sender:
        """Creates what is missing for an address, or for the dead letters of another, or raises."""

    async def subscribe(self, source: Source, receiver: Receiver) -> Feed:
        """Creates what is missing, or raises. From its return, the group misses no message."""

    async def close(self) -> None: ...
