"""Reads one topic as a member of a consumer group."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors

from flowbridge.connectors.kafka.cluster import Cluster, starting, stop
from flowbridge.connectors.offsets import MAX_METADATA, Offsets, report_expired
from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.errors import BrokerError, describe
from flowbridge.settings import MIB
from flowbridge.tasks import until_one_ends

_COMMIT_INTERVAL = 0.1
_REQUEST_TIMEOUT = 4.0
_JOIN_WAIT = 5.0
_MAX_POLL_RECORDS = 200  # few enough to be handled before the garbage collector has to visit them

log = logging.getLogger("flowbridge")


class _Partition(Offsets):
    def __init__(self, partition: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.partition = partition


class KafkaDelivery(Delivery, gc=False):
    def origin(self) -> Mapping[str, str]:
        return {"partition": str(cast(_Partition, self.window).partition), "offset": str(self.position)}


class KafkaFeed(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, cluster: Cluster, source: Source, receiver: Receiver) -> None:
        self._cluster = cluster
        self._source = source
        self._receiver = receiver
        self._partitions: dict[TopicPartition, _Partition] = {}
        self._committed: dict[TopicPartition, tuple[int, str]] = {}
        self._max_metadata = MAX_METADATA
        self._committing = asyncio.Lock()
        self._joined = asyncio.Event()
        self._room = asyncio.Event()
        self._uncommitted = asyncio.Event()
        session_timeout_ms = int(cluster.options.session_timeout * 1000)
        self._consumer = AIOKafkaConsumer(
            **cluster.client_arguments(),
            group_id=source.group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=min(1000, session_timeout_ms // 3),
            rebalance_timeout_ms=int(source.recall_timeout * 1000) + 15_000,
            fetch_max_bytes=min(source.max_in_flight_bytes, 8 * MIB),
            # A busy partition waits behind the long poll for its idle neighbours.
            fetch_max_wait_ms=100,
        )

    async def open(self, topics: list[str]) -> None:
        async with starting(self._consumer):
            self._consumer.subscribe(topics, listener=self)
            with suppress(TimeoutError):  # a rebalance may take long, and loses nothing
                await asyncio.wait_for(self._joined.wait(), _JOIN_WAIT)
            if not self.active:
                await self._consumer.committed(TopicPartition(self._source.address, 0))  # raises if refused

    @property
    def active(self) -> bool:
        return self._joined.is_set()

    @property
    def lag(self) -> int:
        assigned = self._consumer.assignment()
        return sum(
            max((self._consumer.highwater(partition) or 0) - offsets.next, 0)
            for partition, offsets in self._partitions.items()
            if partition in assigned and offsets.next is not None
        )

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        commits = {}
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                admin = await self._cluster.admin()  # the consumer does not show a commit's metadata
                commits = await admin.list_consumer_group_offsets(
                    self._source.group, partitions=list(assigned)
                )
                await self._report_expired({each: commit.offset for each, commit in commits.items()})
        except Exception as error:
            log.warning("cannot read the last commits, so events may repeat: %s", describe(error))
        self._partitions = {
            partition: _Partition(partition.partition, self._finished, *commits.get(partition, ()))
            for partition in assigned
        }
        self._consumer.resume(*assigned)
        self._joined.set()
        self._room.set()

    async def _report_expired(self, commits: dict[TopicPartition, int]) -> None:
        """aiokafka would move on to the oldest record without a word."""
        if read_before := [partition for partition, offset in commits.items() if offset >= 0]:
            for partition, start in (await self._consumer.beginning_offsets(read_before)).items():
                report_expired(f"{partition.topic}[{partition.partition}]", commits[partition], start)

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self._joined.clear()
        if self._partitions:
            await self._receiver.recall()
            await self._settle()

    def _finished(self, _: int) -> None:
        self._room.set()
        self._uncommitted.set()

    async def run(self) -> None:
        await until_one_ends(self._poll(), self._keep_committing())

    async def _poll(self) -> None:
        # An error ends the feed: aiokafka has by then moved past records that it did not return.
        while True:
            wanted, room = self._wanted()
            if wanted:
                everything = len(wanted) == len(self._partitions)
                batches = await self._consumer.getmany(
                    *wanted, timeout_ms=1000 if everything else 20, max_records=min(room, _MAX_POLL_RECORDS)
                )
                for partition, records in batches.items():
                    self._pass_on(self._partitions[partition], records)
                await asyncio.sleep(0)
            else:
                await self._wait_for_room()

    async def _wait_for_room(self) -> None:
        self._room.clear()
        # Polling a partition that does not exist takes nothing, yet keeps the membership and shows errors.
        await self._consumer.getmany(TopicPartition(self._source.address, -1))
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._room.wait()

    def _wanted(self) -> tuple[list[TopicPartition], int]:
        """A partition may hold as much as is still free, so a stuck one always leaves room for the rest."""
        windows = self._partitions.values()
        free = self._source.max_in_flight - sum(len(window.unfinished) for window in windows)
        free_bytes = self._source.max_in_flight_bytes - sum(window.bytes for window in windows)
        wanted = [
            partition
            for partition, window in self._partitions.items()
            if len(window.unfinished) < free and window.bytes < free_bytes
        ]
        return wanted, (free + 1) // 2

    def _pass_on(self, offsets: _Partition, records: Sequence[Any]) -> None:
        if offsets.next is not None and records[0].offset < offsets.next:
            self._partitions = {}  # committing their offsets would skip records of the new log
            raise BrokerError(f"partition {offsets.partition} was cut back or created anew")
        if finished_before := offsets.advance(records[0].offset, records[-1].offset):
            records = [record for record in records if not finished_before(record.offset)]
            self._uncommitted.set()
        deliveries = []
        for record in records:
            offset = record.offset
            delivery = KafkaDelivery(
                record.headers, record.value, None, record.key, window=offsets, position=offset
            )
            offsets.admit(offset, delivery.weigh())
            deliveries.append(delivery)
        self._receiver.receive(deliveries)

    async def _keep_committing(self) -> None:
        while True:
            await self._uncommitted.wait()
            await asyncio.sleep(_COMMIT_INTERVAL)
            self._uncommitted.clear()
            try:
                await self._commit()
            except (errors.CommitFailedError, errors.IllegalStateError, TimeoutError):
                self._uncommitted.set()  # a rebalance, or the broker is away

    async def _commit(self) -> None:
        async with asyncio.timeout(_REQUEST_TIMEOUT), self._committing:
            changed = {
                partition: checkpoint
                for partition, offsets in self._partitions.items()
                if (checkpoint := offsets.checkpoint(self._max_metadata))
                and checkpoint != self._committed.get(partition)
            }
            if not changed:
                return
            try:
                await self._consumer.commit(changed)
            except errors.OffsetMetadataTooLargeError:
                self._max_metadata //= 2
                self._uncommitted.set()
            else:
                self._committed |= changed

    async def _settle(self) -> None:
        try:
            await self._commit()
        except (errors.KafkaError, TimeoutError) as error:
            log.warning(
                "cannot commit on %r, so events will repeat: %s", self._source.address, describe(error)
            )
        finally:
            self._partitions, self._committed = {}, {}

    async def close(self) -> None:
        try:
            await self._settle()
        finally:
            await stop(self._consumer)
