"""What a connector may offer the command line, beyond moving messages. Nothing here joins a group."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flowbridge.wire import Message


@dataclass(frozen=True)
class Place:
    """An address, and for an incoming channel its group and dead-letter address."""

    address: str
    group: str | None = None
    dead_letter: str | None = None


@dataclass(frozen=True)
class State:
    exists: bool
    can_create: bool
    backlog: int | None = None
    """The events that the group has not finished, or with no group those that the address holds."""
    dead_letters: int | None = None
    is_read: bool | None = None
    """Whether a member of the group is connected, if the broker tells."""


class Seen(Message, gc=False, kw_only=True):
    origin: Mapping[str, str]
    """What `Delivery.origin` would give."""


class DeadLetterBox(Protocol):
    def read(self) -> AsyncIterator[Sequence[Seen]]:
        """The letters that were there when the box was opened, and were not replayed, oldest first."""

    async def replay(self, letters: Sequence[Seen], originals: Sequence[Message]) -> None:
        """Gives each letter's original to the group alone. A letter goes only once that is confirmed."""


class Inspector(Protocol):
    keeps_history: bool

    async def state(self, place: Place) -> State:
        """Creates nothing."""

    def watch(
        self, place: Place, *, from_start: bool, follow: bool, shared: bool, tell: Callable[[str], None]
    ) -> AsyncGenerator[Sequence[Seen], None]:
        """Copies of the address's messages, after an empty batch that says it is ready.

        `shared` is the user's word that some other consumer gets them all. `tell` takes notes for the user.
        """

    async def groups(self, address: str) -> list[Place]:
        """The flowbridge groups of an address, if the broker can list them."""

    def dead_letters(self, place: Place) -> AbstractAsyncContextManager[DeadLetterBox]: ...


@runtime_checkable
class Inspectable(Protocol):
    def inspector(self) -> Inspector: ...


def groups_among(address: str, addresses: Iterable[str]) -> list[Place]:
    """The groups of an address, as the names of their replay and default dead-letter addresses tell."""
    known, start = set(addresses), f"{address}."
    stems = {each.rpartition(".")[0] for each in known if each.endswith((".dlq", ".replay"))}
    # `orders.eu.billing.dlq` may be that of `orders.eu`.
    owners = tuple(f"{each}." for each in known if each.startswith(start))
    return [
        Place(address, stem.removeprefix(start), f"{stem}.dlq")
        for stem in sorted(stems)
        if stem.startswith(start) and not stem.startswith(owners)
    ]


async def until_created(
    exists: Callable[[], Awaitable[object]], address: str, tell: Callable[[str], None]
) -> bool:
    """Whether it had to wait."""
    if await exists():
        return False
    tell(f"{address!r} does not exist yet: waiting for it")
    while not await exists():
        await asyncio.sleep(0.2)
    return True
