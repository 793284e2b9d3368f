"""Looks at exchanges and queues, and leaves them as they were."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiormq
from msgspec.structs import replace

from flowbridge.connectors.amqp.connection import Connection, lost_as_error
from flowbridge.connectors.amqp.deliveries import body_of, origin_of
from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.connectors.amqp.sender import DeadLetterSender
from flowbridge.connectors.amqp.topology import Topology
from flowbridge.connectors.inspection import Place, Seen, State, until_created
from flowbridge.errors import BrokerError, describe
from flowbridge.settings import MIB, BrokerUrl
from flowbridge.wire import AMQP, Message

_BATCH = 200
_POLL = 0.1
_DELIVERIES, _MAX_LOOKS = "x-delivery-count", 8
_WATCH_QUEUE: dict[str, Any] = {
    "x-max-length-bytes": 256 * MIB,
    "x-queue-type": "classic",
}  # a slow reader only misses some


class Taken(Seen, gc=False, kw_only=True):
    tag: int


class AmqpInspector:
    keeps_history = False

    def __init__(self, url: BrokerUrl, options: AmqpOptions) -> None:
        self._url = url
        self._options = options

    @asynccontextmanager
    async def _connected(self, place: Place) -> AsyncIterator[tuple[Connection, Topology]]:
        connection = Connection(self._url, self._options)
        async with connection.opening():
            yield connection, Topology(connection, self._options, place.address)
        await connection.close()

    async def state(self, place: Place) -> State:
        async with self._connected(place) as (_, topology):
            waiting = await topology.length_of(topology.unclaimed)
            if place.group is None:
                return State(await topology.has_exchange(place.address), self._options.declare, waiting)
            queue = await topology.look_at(topology.queue_of(place.group))
            dead_letters = await topology.length_of(place.dead_letter)
        can_create = self._options.declare and not self._options.queue
        if queue is None:
            return State(False, can_create, waiting, dead_letters)
        return State(True, can_create, queue.message_count, dead_letters, bool(queue.consumer_count))

    async def watch(
        self, place: Place, *, from_start: bool, follow: bool, shared: bool, tell: Callable[[str], None]
    ) -> AsyncGenerator[Sequence[Seen], None]:
        async with self._connected(place) as (connection, topology), AsyncExitStack() as stack:
            await until_created(partial(topology.has_exchange, place.address), place.address, tell)
            channel, arrived = await connection.channel(), asyncio.Queue[Any]()
            queue = str((await channel.queue_declare(exclusive=True, arguments=_WATCH_QUEUE)).queue)
            stack.push_async_callback(_unbind, connection, queue, place.address, topology.unclaimed)
            await channel.basic_qos(prefetch_count=2 * _BATCH)
            await channel.basic_consume(queue, arrived.put)
            if topology.unclaimed and await topology.has_exchange(topology.unclaimed):
                await channel.queue_bind(queue, topology.unclaimed)
            is_bound: bool | None = None
            checked = 0.0
            while True:
                # Bound to the address with no group beside it, this queue would take what is held for one.
                if asyncio.get_running_loop().time() > checked + _POLL:
                    may_bind = shared or await topology.has_group(place.group)
                    if may_bind != is_bound:
                        await (channel.queue_bind if may_bind else channel.queue_unbind)(
                            queue, place.address, "#"
                        )
                        if not may_bind:
                            tell(
                                f"no flowbridge group reads {place.address!r}, so only events that reach no "
                                "queue are shown. If another program reads them all, add --shared"
                            )
                        if is_bound is None:
                            yield []
                    is_bound, checked = may_bind, asyncio.get_running_loop().time()
                with suppress(TimeoutError):
                    first = await asyncio.wait_for(arrived.get(), _POLL)
                    batch = [
                        _message(each)
                        for each in (first, *(arrived.get_nowait() for _ in range(arrived.qsize())))
                    ]
                    await channel.basic_ack(batch[-1].tag, multiple=True)
                    yield batch

    async def groups(self, address: str) -> list[Place]:
        return []

    @asynccontextmanager
    async def dead_letters(self, place: Place) -> AsyncIterator["_Box"]:
        async with self._connected(place) as (connection, topology):
            box = _Box(connection, await connection.channel(), topology, place)
            try:
                yield box
            finally:
                with suppress(aiormq.AMQPError, aiormq.ChannelInvalidStateError):
                    await box.settle()


class _Box:
    """It takes letters without acknowledging them, so they go back when its connection closes."""

    def __init__(
        self, connection: Connection, channel: aiormq.Channel, topology: Topology, place: Place
    ) -> None:
        self._connection = connection
        self._channel = channel
        self._topology = topology
        self._queue = str(place.dead_letter)
        self._target = topology.queue_of(str(place.group))
        self._confirming: aiormq.Channel | None = None
        self._held: dict[int, Taken] = {}

    async def read(self) -> AsyncIterator[Sequence[Seen]]:
        # Counted first, as a replayed event that fails again comes back to this queue.
        for _ in range(await self._topology.length_of(self._queue) or 0):
            taken = await self._channel.basic_get(self._queue)
            if not isinstance(taken.delivery, aiormq.spec.Basic.GetOk):
                break
            letter = _message(taken)
            self._held[letter.tag] = letter
        # A quorum queue does not keep the order of what goes back to it.
        letters = sorted(
            self._held.values(), key=lambda each: str(dict(each.headers).get("dead-letter-time"))
        )
        for start in range(0, len(letters), _BATCH):
            yield letters[start : start + _BATCH]

    async def replay(self, letters: Sequence[Any], originals: Sequence[Message]) -> None:
        await self._move(letters, originals, self._target)

    async def _move(self, letters: Sequence[Taken], messages: Sequence[Message], queue: str) -> None:
        self._confirming = self._confirming or await self._connection.channel(confirms=True)
        failures = await DeadLetterSender(self._connection, self._confirming, queue).send(messages)
        with lost_as_error():
            for index, letter in enumerate(letters):
                if index not in failures:
                    await self._channel.basic_ack(self._held.pop(letter.tag).tag)
        for error in failures.values():
            raise BrokerError(f"cannot send to {queue!r}: {describe(error)}") from error

    async def settle(self) -> None:
        # Each look is a delivery, and a queue that others made discards a message after twenty.
        worn = [each for each in self._held.values() if dict(each.headers).get(_DELIVERIES, 0) >= _MAX_LOOKS]
        if worn:
            renewed = [
                replace(each, headers=[pair for pair in each.headers if pair[0] != _DELIVERIES])
                for each in worn
            ]
            await self._move(worn, renewed, self._queue)
        # Two calls that wait for the queue make the broker pass on the acknowledgements that it holds.
        for _ in range(2 if self._confirming else 0):
            await self._channel.basic_get(self._queue)
        await self._channel.close()


def _message(message: Any) -> Taken:
    properties, delivery = message.header.properties, message.delivery
    return Taken(
        list((properties.headers or {}).items()),
        body_of(message),
        properties.content_type,
        AMQP.key_in(properties.headers),
        origin=origin_of(properties, delivery.routing_key),
        tag=delivery.delivery_tag,
    )


async def _unbind(connection: Connection, queue: str, address: str, unclaimed: str | None) -> None:
    """The broker fails a publish that it has routed to a queue which is just going."""
    with suppress(Exception), lost_as_error():
        async with asyncio.timeout(1):
            channel = await connection.channel()
            await channel.queue_unbind(queue, address, "#")
            if unclaimed:
                await channel.queue_unbind(queue, unclaimed, "")
            await asyncio.sleep(_POLL)
