"""Reads one subscription, as far as the window allows."""

import asyncio
from collections.abc import Mapping
from itertools import count
from typing import Any, Self

import pulsar

from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.connectors.pulsar import holds
from flowbridge.connectors.pulsar.client import Client
from flowbridge.connectors.window import Window
from flowbridge.errors import BrokerError
from flowbridge.tasks import cancel, start_later

_WAIT_MS = 100
_MAX_BATCH = 500


class PulsarDelivery(Delivery, gc=False, kw_only=True):
    message_id: Any

    def origin(self) -> Mapping[str, str]:
        return {"message-id": str(self.message_id)}


class PulsarFeed:
    lag = None  # only the admin API knows

    def __init__(self, client: Client, consumer: Any, source: Source, receiver: Receiver, limit: int) -> None:
        self._client = client
        self._consumer = consumer
        self._source = source
        self._receiver = receiver
        self._limit = limit
        self._window = Window(self._acknowledge)
        self._message_ids: dict[int, Any] = {}
        self._positions = count()
        self._finished = asyncio.Event()

    @classmethod
    async def open(cls, client: Client, source: Source, receiver: Receiver) -> Self:
        kind, limit = client.options.subscription_type, source.max_in_flight
        if kind == "shared":  # or the first replica would take the whole backlog
            limit = min(limit, 2 * source.concurrency)
        consumer = await client.consumer(
            source.address, source.group, kind, min(limit, client.options.prefetch)
        )
        return cls(client, consumer, source, receiver, limit)

    @property
    def active(self) -> bool:
        return bool(self._consumer.is_connected())

    async def run(self) -> None:
        removing = start_later(holds.keep_removing(self._client, self._source.address))
        try:
            while self.active:
                if self._has_room():
                    # Not `receive_async`, in which a message can overtake one that is just being queued.
                    self._pass_on(await self._client.in_thread(self._next, _WAIT_MS))
                else:
                    self._finished.clear()
                    await self._finished.wait()
            raise BrokerError("the connection was lost, or the topic has moved to another broker")
        finally:
            await cancel(removing)

    def _has_room(self) -> bool:
        window = self._window
        return len(window.unfinished) < self._limit and window.bytes < self._source.max_in_flight_bytes

    def _next(self, wait_ms: int) -> Any:
        try:
            return self._consumer.receive(wait_ms)
        except pulsar.Timeout:
            return None

    def _pass_on(self, message: Any) -> None:
        """With those behind it that the client already has."""
        deliveries = []
        while message is not None:
            deliveries.append(self._admit(message))
            message = self._next(0) if self._has_room() and len(deliveries) < _MAX_BATCH else None
        if deliveries:
            self._receiver.receive(deliveries)

    def _admit(self, message: Any) -> PulsarDelivery:
        position = next(self._positions)
        self._message_ids[position] = message_id = message.message_id()
        delivery = PulsarDelivery(
            list(message.properties().items()),
            message.data() or (None if message.has_null_value() else b""),
            key=_key_of(message),
            window=self._window,
            position=position,
            message_id=message_id,
        )
        self._window.admit(position, delivery.weigh())
        return delivery

    def _acknowledge(self, position: int) -> None:
        self._consumer.acknowledge_async(self._message_ids.pop(position), None)  # the client groups them
        self._finished.set()

    async def close(self) -> None:
        self._window.unfinished.clear()  # a closed consumer of a partitioned topic raises on acknowledgements
        await self._client.close()


def _key_of(message: Any) -> bytes | None:
    """The key that the broker shares the messages by."""
    try:
        return (message.ordering_key() or message.partition_key()).encode() or None
    except UnicodeDecodeError as error:  # the client takes every key for text
        return error.object
