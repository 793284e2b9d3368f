"""Reads for a group while it holds the group's lease."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from flowbridge.connectors.nats import headers
from flowbridge.connectors.nats.connection import Connection
from flowbridge.connectors.nats.cursor import IDLE_LIMIT, Cursor, Record
from flowbridge.connectors.nats.lease import RENEWAL_SECONDS, Checkpoints, Lease
from flowbridge.connectors.nats.streams import Stream, find_stream
from flowbridge.connectors.offsets import Offsets, report_expired
from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.errors import BrokerError
from flowbridge.tasks import cancel, until_one_ends

_COMMIT_INTERVAL = 0.1
_MAX_CHECKPOINT = 32_768
_MAX_PULL = 2000


class NatsDelivery(Delivery, gc=False, kw_only=True):
    def origin(self) -> Mapping[str, str]:
        return {"sequence": str(self.position)}


class NatsFeed:
    active = True

    def __init__(
        self, connection: Connection, subjects: list[str], lease: Lease, source: Source, receiver: Receiver
    ) -> None:
        self._connection = connection
        self._subjects = subjects
        self._lease = lease
        self._source = source
        self._receiver = receiver
        self._readers: list[_Reader] = []
        self._renewing: asyncio.Task[None] | None = None

    @property
    def lag(self) -> int | None:
        return sum(reader.lag for reader in self._readers) if self._readers else None

    async def run(self) -> None:
        await until_one_ends(self._connection.until_lost(), self._read())

    async def _read(self) -> None:
        checkpoints = await self._lease.take()
        self._readers = [await self._reader(subject, checkpoints) for subject in self._subjects]
        # It outlives this call: the lease must hold while the last handlers finish.
        self._renewing = asyncio.create_task(self._keep_renewing())
        await until_one_ends(asyncio.shield(self._renewing), *(reader.run() for reader in self._readers))

    async def _reader(self, subject: str, checkpoints: Checkpoints) -> "_Reader":
        """It looks the stream up again, as it may have stood by for long."""
        if (stream := await find_stream(self._connection, subject)) is None:
            raise BrokerError(f"the stream of {subject!r} is gone")
        return _Reader(self._connection, stream, checkpoints, self._source, self._receiver)

    def _checkpoints(self) -> Checkpoints:
        return {reader.stream.identity: reader.checkpoint() for reader in self._readers}

    async def _keep_renewing(self) -> None:
        renewed = monotonic()
        while True:
            await asyncio.sleep(_COMMIT_INTERVAL)
            is_due = monotonic() - renewed > RENEWAL_SECONDS
            if is_due or any(reader.has_moved for reader in self._readers):
                renewed = monotonic()
                await self._lease.renew(self._checkpoints())

    async def close(self) -> None:
        try:
            await cancel(self._renewing)
            if self._connection.client.is_connected:
                checkpoints = self._checkpoints() if self._readers else None
                await self._connection.unless_lost(self._lease.release(checkpoints))
        finally:
            await self._connection.close()


class _Reader:
    """Passes on the messages of one stream, as far as the window has room."""

    def __init__(
        self, connection: Connection, stream: Stream, checkpoints: Checkpoints, source: Source, to: Receiver
    ) -> None:
        self.stream = stream
        self.lag = 0
        self.has_moved = False
        self._connection = connection
        self._source = source
        self._receiver = to
        self._start = checkpoints.get(stream.identity, (0, ""))
        if self._start[0] > stream.info.state.last_seq + 1:  # the stream was cut back
            self._start = 0, ""
        self._offsets = Offsets(self._finished, *self._start)
        self._room = asyncio.Event()
        self._reported = 0

    @property
    def _next(self) -> int:
        """The sequence to read next, or 0 for a group that has read nothing."""
        return self._offsets.next or self._start[0]

    def _finished(self, _: int) -> None:
        self.has_moved = True
        self._room.set()

    def checkpoint(self) -> tuple[int, str]:
        self.has_moved = False
        return self._offsets.checkpoint(_MAX_CHECKPOINT) or self._start

    async def run(self) -> None:
        while True:
            if await self._wait_for_room():
                found = await find_stream(self._connection, self.stream.subject)
                if found is None or found.identity != self.stream.identity:
                    raise BrokerError(f"the stream {self.stream.name!r} was deleted")
                self._report_gap(found.info.state.first_seq)
                async with Cursor.at(self._connection, self.stream, self._next) as cursor:
                    while room := await self._wait_for_room():
                        if records := await cursor.read(*room):
                            self._pass_on(records)
                        self.lag = cursor.pending

    async def _wait_for_room(self) -> tuple[int, int] | None:
        """How many messages and bytes fit, or None before the server would forget the cursor."""
        with suppress(TimeoutError):
            async with asyncio.timeout(IDLE_LIMIT / 2):
                while True:
                    count = self._source.max_in_flight - len(self._offsets.unfinished)
                    size = self._source.max_in_flight_bytes - self._offsets.bytes
                    if count > 0 and size > 0:
                        return min(count, _MAX_PULL), size
                    self._room.clear()
                    await self._room.wait()
        return None

    def _report_gap(self, first: int) -> None:
        """Gaps are usual in a stream with other subjects, and among dead letters, which a replay deletes."""
        subject = self.stream.subject
        if self._next and self.stream.info.config.subjects == [subject] and not subject.endswith(".dlq"):
            report_expired(self.stream.name, max(self._next, self._reported), first)
            self._reported = first

    def _pass_on(self, records: list[Record]) -> None:
        offsets, deliveries = self._offsets, []
        self._report_gap(records[0].sequence)
        was_finished = offsets.advance(records[0].sequence, records[-1].sequence)
        for sequence, message in records:
            if not (was_finished and was_finished(sequence)):
                delivery = NatsDelivery(*headers.read(message), window=offsets, position=sequence)
                offsets.admit(sequence, delivery.weigh())
                deliveries.append(delivery)
        self._receiver.receive(deliveries)
