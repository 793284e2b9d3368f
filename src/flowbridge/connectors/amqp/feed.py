"""Reads one group's queue, after any events that were waiting for a first group."""

import asyncio
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import aiormq

from flowbridge.connectors.amqp.connection import Connection, lost_as_error
from flowbridge.connectors.amqp.deliveries import Acknowledgements, AmqpDelivery, body_of
from flowbridge.connectors.amqp.topology import Topology
from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.errors import BrokerError
from flowbridge.wire import AMQP

_MAX_PREFETCH = 65_535
_LAST_DELIVERY = 18
_ACK_DELAY = 0.02
_POLL = 0.05
_UNCLAIMED_INTERVAL = 2.0
_MAX_PAUSE = 15.0  # after 30 s of a full socket, the broker closes the connection
_LEASE = 25 * 60.0  # after 30 min without an acknowledgement, the broker closes the channel


class AmqpFeed:
    active = True
    lag: int | None = None

    def __init__(
        self, connection: Connection, topology: Topology, queue: str, source: Source, receiver: Receiver
    ) -> None:
        self._connection = connection
        self._topology = topology
        self._queue = queue
        self._source = source
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._prefetch = min(source.max_in_flight, _MAX_PREFETCH)
        self._window = Acknowledgements(self._finished)
        self._arrived: list[Delivery] = []
        self._last_tag = 0
        self._queues_read: list[str] = []
        self._accepting = self._may_discard = True
        self._paused_since: float | None = None
        self._acks: deque[tuple[int, bool]] = deque()
        self._ack_due = asyncio.Event()
        self._ack_timer: asyncio.TimerHandle | None = None
        self._broken: asyncio.Future[BaseException] = self._loop.create_future()
        self._channel: aiormq.Channel

    async def open(self) -> None:
        self._may_discard = not await self._topology.keeps_redelivering(self._queue)
        self._channel = await self._connection.channel()
        await self._channel.basic_qos(prefetch_count=self._prefetch)
        self._channel.on_consumer_cancel_callbacks.add(self._cancelled)
        self._channel.closing.add_done_callback(self._closed)

    def _break(self, error: BaseException) -> None:
        self._accepting = False
        if not self._broken.done():
            self._broken.set_result(error)

    async def _cancelled(self, _: object) -> None:
        self._break(
            BrokerError(f"the broker cancelled the consumer of {self._queue!r}; was the queue deleted?")
        )

    def _closed(self, closing: asyncio.Future[Any]) -> None:
        error = None if closing.cancelled() else closing.exception()
        self._break(error if isinstance(error, Exception) else BrokerError("the connection was lost"))

    async def run(self) -> None:
        tasks = [
            asyncio.create_task(job) for job in (self._consume(), self._keep_acknowledging(), self._watch())
        ]
        try:
            endings: list[asyncio.Future[Any]] = [*tasks, self._broken]
            done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if self._broken.done():
                raise self._broken.result()
            with lost_as_error():
                done.pop().result()
        finally:
            self._accepting = False
            self._arrived = []
            self._resume()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _consume(self) -> None:
        """Returns, for a fresh start, when there are unclaimed events that should come first."""
        topology = self._topology
        if await self._wait_for_unclaimed():
            assert topology.unclaimed
            consumer = await self._start(topology.unclaimed)
            while waiting := (await topology.count_unclaimed()).message_count:
                self.lag = waiting
                await asyncio.sleep(_POLL)
            await asyncio.sleep(_POLL)
            if not (last_unclaimed := self._last_tag):
                return  # another member of this group got them
            await self._start(self._queue)
            # The other members wait for as long as this consumer is there.
            while (oldest := self._window.oldest) and oldest <= last_unclaimed:
                await asyncio.sleep(_POLL)
            await asyncio.shield(self._channel.basic_cancel(consumer))
            await topology.drop_claim()
        else:
            await self._start(self._queue)
        while not ((await topology.count_unclaimed()).message_count and await topology.claim(self._queue)):
            self.lag = await topology.length_of(self._queue)
            await asyncio.sleep(_UNCLAIMED_INTERVAL)

    async def _wait_for_unclaimed(self) -> bool:
        """Whether there are unclaimed events for this member. Waits while another member has them."""
        while True:
            unclaimed = await self._topology.count_unclaimed()
            if not (unclaimed.message_count or unclaimed.consumer_count):
                await self._topology.drop_claim()
                return False
            if not await self._topology.claim(self._queue):
                return False
            if not unclaimed.consumer_count:
                return True
            await asyncio.sleep(_POLL)

    async def _start(self, queue: str) -> str:
        # Shielded: cancelling a call closes its channel, and acknowledgements are still to go through it.
        self._queues_read.append(queue)
        started = await asyncio.shield(self._channel.basic_consume(queue, self._on_message))
        return str(started.consumer_tag)

    async def _on_message(self, message: Any) -> None:
        if not self._accepting:
            return  # it goes back to the queue when the channel closes
        tag, properties = message.delivery.delivery_tag, message.header.properties
        if tag != self._last_tag + 1:  # a later acknowledgement would cover the missing one
            return self._break(BrokerError(f"delivery {self._last_tag + 1} did not arrive"))
        delivery = AmqpDelivery(
            list(properties.headers.items()) if properties.headers else (),
            body_of(message),
            properties.content_type,
            AMQP.key_in(properties.headers),
            message.delivery.routing_key,
            window=self._window,
            position=tag,
            properties=properties,
        )
        if self._may_discard and _deliveries_so_far(message) >= _LAST_DELIVERY:
            delivery.doomed = f"{self._queue!r} may discard it at its 20th delivery: see x-delivery-limit"
        self._window.admit(tag, delivery.weigh())
        self._last_tag = tag
        if not self._arrived:
            self._loop.call_soon(self._pass_on)
        self._arrived.append(delivery)
        if self._window.bytes >= self._source.max_in_flight_bytes:
            self._connection.socket.pause_reading()
            self._paused_since = self._paused_since or monotonic()

    def _pass_on(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._receiver.receive(arrived)

    def _resume(self) -> None:
        if self._paused_since is not None:
            self._paused_since = None
            self._connection.socket.resume_reading()

    async def _watch(self) -> None:
        """Returns, for a fresh start, before slow handlers make the broker give up on this consumer."""
        last_tags: deque[tuple[float, int]] = deque()
        while self._accepting or self._window.unfinished:
            await asyncio.sleep(min(1, _MAX_PAUSE / 2))
            now = monotonic()
            if self._paused_since and now - self._paused_since > _MAX_PAUSE:
                self._accepting = False  # drain the socket, and finish what is here
                self._resume()
            last_tags.append((now, self._last_tag))
            while now - last_tags[0][0] > _LEASE:
                _, expired = last_tags.popleft()
                if (oldest := self._window.oldest) and oldest <= expired:
                    return

    def _finished(self) -> None:
        if self._paused_since and self._window.bytes < self._source.max_in_flight_bytes:
            self._resume()
        if len(self._window.unsent) * 4 >= self._prefetch:
            self._ack_due.set()
        elif self._ack_timer is None:
            self._ack_timer = self._loop.call_later(_ACK_DELAY, self._ack_due.set)

    async def _keep_acknowledging(self) -> None:
        while True:
            await self._ack_due.wait()
            self._ack_due.clear()
            if self._ack_timer:
                self._ack_timer.cancel()
                self._ack_timer = None
            await self._acknowledge()

    async def _acknowledge(self) -> None:
        self._acks.extend(self._window.take())
        while self._acks:
            await self._channel.basic_ack(*self._acks[0], wait=False)
            self._acks.popleft()

    async def _wait_for_queue(self, queue: str) -> None:
        """Returns when the queue has every acknowledgement that the channel has.

        While a quorum queue is busy, the broker's channel holds acknowledgements back, and forgets them if
        it closes. Adding and cancelling a spare consumer waits for the queue. Cancelling the real one would
        too, but then the next member would get later events before our unfinished ones are back.
        """
        spare = await self._channel.basic_consume(queue, self._on_message)
        await self._channel.basic_cancel(str(spare.consumer_tag))

    async def close(self) -> None:
        try:
            with suppress(aiormq.AMQPError, aiormq.ChannelInvalidStateError, BrokerError), lost_as_error():
                await self._acknowledge()
                for queue in self._queues_read if self._last_tag else ():
                    await self._wait_for_queue(queue)
                await self._channel.close()
        finally:
            await self._connection.close()


def _deliveries_so_far(message: Any) -> int:
    headers = message.header.properties.headers if message.delivery.redelivered else None
    count = (headers or {}).get("x-delivery-count")
    return count if isinstance(count, int) else 0
