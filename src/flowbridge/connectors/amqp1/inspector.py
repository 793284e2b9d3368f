"""Looks at Artemis's addresses and queues, and leaves them as they were."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from flowbridge.connectors.amqp1.connection import Connection, connecting
from flowbridge.connectors.amqp1.feed import Amqp1Feed
from flowbridge.connectors.amqp1.options import Amqp1Options
from flowbridge.connectors.amqp1.sender import Amqp1Sender
from flowbridge.connectors.amqp1.topology import Queue, Topology, unclaimed_of
from flowbridge.connectors.inspection import Place, Seen, State, until_created
from flowbridge.connectors.protocol import Delivery, Source
from flowbridge.connectors.waves import InWaves
from flowbridge.errors import BrokerError, SettingsError
from flowbridge.settings import BrokerUrl
from flowbridge.tasks import cancel
from flowbridge.wire import Message

_BATCH = 200
_POLL = 0.2
_PATIENCE = 10.0


class Taken(Seen, gc=False, kw_only=True):
    acknowledge: Callable[[], None]


class _Inbox:
    def __init__(self) -> None:
        self._arrived: list[Taken] = []
        self._changed = asyncio.Event()

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        self._arrived += [
            Taken(
                it.headers, it.body, it.content_type, it.key, origin=it.origin(), acknowledge=it.acknowledge
            )
            for it in deliveries
        ]
        self._changed.set()

    async def recall(self) -> None:
        pass

    async def take(self, most: int, timeout: float) -> list[Taken]:
        """Nothing, if nothing comes in time."""
        if not self._arrived:
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)
        batch, self._arrived = self._arrived[:most], self._arrived[most:]
        return batch


class Amqp1Inspector:
    keeps_history = False

    def __init__(self, url: BrokerUrl, options: Amqp1Options) -> None:
        if not options.management:
            raise SettingsError("this command needs Artemis's management, and options.management is false")
        self._url = url
        self._options = options

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[tuple[Connection, Topology]]:
        async with connecting(self._url, self._options) as connection:
            yield connection, Topology(connection, self._options)
        await connection.close()

    @asynccontextmanager
    async def _reading(self, queue: Queue, window: int) -> AsyncIterator[tuple[_Inbox, Connection]]:
        source = Source(
            address=queue.name,
            group="",
            concurrency=1,
            max_in_flight=window,
            max_in_flight_bytes=sys.maxsize,
            recall_timeout=0,
        )
        async with self._connected() as (connection, topology):
            feed = Amqp1Feed(connection, topology, source, inbox := _Inbox())
            await feed.open([queue])
            running = asyncio.create_task(feed.run())
            try:
                yield inbox, connection
            finally:
                await cancel(running)
                await feed.close()  # in good order even after an error, so that what was replayed is gone
                if not running.cancelled():
                    running.result()

    async def state(self, place: Place) -> State:
        async with self._connected() as (_, topology):
            waiting = await topology.length_of(unclaimed_of(place.address))
            if place.group is None:
                return State(waiting is not None, self._options.declare, waiting)
            queue = topology.queue_of(place.address, place.group)
            backlog = await topology.length_of(queue)
            is_read = bool(await topology.ask_queue(queue, "getConsumerCount"))
            dead_letters = await topology.length_of(unclaimed_of(str(place.dead_letter)))
        can_create = self._options.declare and not self._options.queue
        held = waiting if backlog is None else backlog
        return State(backlog is not None, can_create, held, dead_letters, is_read)

    async def watch(
        self, place: Place, *, from_start: bool, follow: bool, shared: bool, tell: Callable[[str], None]
    ) -> AsyncGenerator[Sequence[Seen], None]:
        address = place.address
        async with self._connected() as (_, topology):
            await until_created(partial(topology.has_address, address), address, tell)
            # With no group beside it, a subscription would take the events that are held for the first.
            if not (shared or await topology.groups_queues(address)):
                tell(f"waiting for a group to read {address!r}. If another program does, add --shared")
                while not await topology.groups_queues(address):
                    await asyncio.sleep(_POLL)
            async with self._reading(Queue(None, address, kind="topic"), 2 * _BATCH) as (inbox, connection):
                yield []
                while not connection.error:
                    if not (shared or await topology.groups_queues(address)):
                        raise BrokerError(f"the last group of {address!r} was deleted")
                    if batch := await inbox.take(_BATCH, _POLL):
                        for each in batch:
                            each.acknowledge()
                        yield batch
                raise BrokerError(connection.error)

    async def groups(self, address: str) -> list[Place]:
        return []

    @asynccontextmanager
    async def dead_letters(self, place: Place) -> AsyncIterator["_Box"]:
        queue = unclaimed_of(str(place.dead_letter))._replace(held=False)
        async with self._connected() as (connection, topology):
            # Counted first, as a replayed event that fails again comes back to this queue.
            if count := await topology.length_of(queue):
                async with self._reading(queue, count) as (inbox, _):
                    yield _Box(connection, topology, place, inbox, count)
            else:
                yield _Box(connection, topology, place, _Inbox(), 0)


@dataclass
class _Box:
    """It takes letters without acknowledging them, so they go back, in order, when it is closed."""

    connection: Connection
    topology: Topology
    place: Place
    inbox: _Inbox
    left: int
    sender: InWaves | None = None

    async def read(self) -> AsyncIterator[Sequence[Seen]]:
        while self.left:
            if not (letters := await self.inbox.take(min(self.left, _BATCH), _PATIENCE)):
                raise BrokerError(f"{self.left} dead letters did not come: is someone else reading them?")
            self.left -= len(letters)
            yield letters

    async def replay(self, letters: Sequence[Any], originals: Sequence[Message]) -> None:
        if self.sender is None:
            queue = self.topology.queue_of(self.place.address, str(self.place.group))
            address, name = [await self.topology.ask_queue(queue, what) for what in ("getAddress", "getName")]
            if name is None:
                raise BrokerError(f"the queue {queue.name!r} does not exist")
            sender = await Amqp1Sender.open(self.connection, Queue(address, name).path)
            self.sender = InWaves(sender, turn=inf)
        failures = await self.sender.send(originals)
        for index, letter in enumerate(letters):
            if index not in failures:
                letter.acknowledge()
        for error in failures.values():
            raise BrokerError(f"cannot replay to the group {self.place.group!r}: {error}") from error
