"""Reads one group's queue, after any events that were waiting for a first group."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import cproton

from flowbridge.connectors.amqp1 import sections
from flowbridge.connectors.amqp1.connection import Connection
from flowbridge.connectors.amqp1.topology import Queue, Topology
from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.connectors.window import Window
from flowbridge.wire import AMQP

_UNCLAIMED_INTERVAL = 0.1
_LAG_INTERVAL = 2.0


class Amqp1Delivery(Delivery, gc=False, kw_only=True):
    properties: list[Any]

    def origin(self) -> Mapping[str, str]:
        return self.told_apart(sections.origin_of(self.properties))


class Amqp1Feed:
    active = True
    lag: int | None = None

    def __init__(
        self, connection: Connection, topology: Topology, source: Source, receiver: Receiver
    ) -> None:
        self._connection = connection
        self._topology = topology
        self._source = source
        self._receiver = receiver
        self._window = Window(self._finished)
        self._positions = count()
        self._unsettled: dict[int, Any] = {}
        self._links: list[Any] = []  # those that are being read
        self._timer: asyncio.Handle | None = None

    async def open(self, queues: list[Queue]) -> None:
        """Nothing comes until `run` gives credit."""
        session = await self._connection.begin()
        attach = self._connection.attach
        self._queues = [
            (each, await attach(session, each.path, sending=False, kind=each.kind)) for each in queues
        ]

    async def run(self) -> None:
        self._connection.on_input = self._take_deliveries
        try:
            for queue, link in self._queues:
                self._links.append(link)
                self._advance()
                if queue.held:
                    await self._until_all_is_here(queue)
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LAG_INTERVAL):
                        await self._connection.until(lambda: False)
                await self._count(queue)
        finally:
            self._links = []

    async def _until_all_is_here(self, queue: Queue) -> None:
        """Twice in a row, as the broker's count misses what is on its way to disk or back from a replica."""
        in_a_row = 0
        while True:
            in_a_row = in_a_row + 1 if await self._count(queue) <= len(self._window.unfinished) else 0
            if in_a_row == 2:
                return
            await asyncio.sleep(_UNCLAIMED_INTERVAL)

    async def _count(self, queue: Queue) -> int:
        length = await self._topology.length_of(queue)
        self.lag = length and max(length - len(self._window.unfinished), 0)
        return length or 0

    def _take_deliveries(self) -> None:
        window, source, arrived = self._window, self._source, []
        for link in [each._impl for each in self._links]:
            while len(window.unfinished) < source.max_in_flight and (
                current := cproton.pn_link_current(link)
            ):
                if cproton.pn_delivery_aborted(current):
                    cproton.pn_delivery_settle(current)
                    continue
                if cproton.pn_delivery_partial(current):
                    break
                size, raw = cproton.pn_link_recv(link, cproton.pn_delivery_pending(current))
                cproton.pn_link_advance(link)
                position = next(self._positions)
                self._unsettled[position] = current
                window.admit(position, size)
                arrived.append(self._delivery(bytes(raw), position))
        # Credit counts messages, whose sizes are not known ahead. Only the socket can hold back bytes.
        if self._links and window.bytes >= source.max_in_flight_bytes:
            self._connection.socket.pause_reading()
        if arrived:
            self._receiver.receive(arrived)

    def _delivery(self, raw: bytes, position: int) -> Amqp1Delivery:
        headers, body, content_type, properties = sections.read(raw)
        headers.pop("_AMQ_DUPL_ID", None)  # Artemis would drop a dead letter or a replay that repeats it
        key = AMQP.key_in(headers)
        return Amqp1Delivery(
            list(headers.items()),
            body,
            content_type,
            key,
            window=self._window,
            position=position,
            properties=properties,
        )

    def _finished(self, position: int) -> None:
        delivery = self._unsettled.pop(position)
        cproton.pn_delivery_update(delivery, cproton.PN_ACCEPTED)
        cproton.pn_delivery_settle(delivery)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        """Sends the acknowledgements, and asks for as much as they made room for."""
        self._timer = None
        if self._window.bytes < self._source.max_in_flight_bytes:
            self._connection.socket.resume_reading()
        self._take_deliveries()
        for link in self._links:
            link.flow(max(self._source.max_in_flight - len(self._window.unfinished) - link.credit, 0))
        self._connection.flush()

    async def close(self) -> None:
        await self._connection.close()
