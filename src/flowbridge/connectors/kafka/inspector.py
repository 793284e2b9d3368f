"""Reads topics outside any group.

Kafka cannot delete one record, or hide one from a group. So a replay goes to a topic that only the failed
group reads, and its record there also marks the dead letter as replayed.
"""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.coordinator.protocol import ConsumerProtocolMemberMetadata
from msgspec.structs import replace

from flowbridge.connectors.inspection import Place, Seen, State, groups_among, until_created
from flowbridge.connectors.kafka.cluster import Cluster, replay_topic, starting, stop
from flowbridge.connectors.kafka.sender import KafkaSender
from flowbridge.errors import BrokerError, describe
from flowbridge.wire import Message

_REPLAY_OF = "dead-letter-replay-of"
_MAX_POLL_RECORDS = 500
_POLL_MS = 200
_MAX_IDLE_POLLS = 150


class Record(Seen, gc=False, kw_only=True):
    timestamp: int


class KafkaInspector:
    keeps_history = True

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def _partitions(self, topic: str | None) -> list[TopicPartition]:
        admin = await self._cluster.admin()
        if topic not in await admin.list_topics():  # asking for it by name could create it
            return []
        [described] = await admin.describe_topics([topic])
        return [TopicPartition(topic, each["partition"]) for each in described["partitions"]]

    @asynccontextmanager
    async def _reading(self, partitions: list[TopicPartition]) -> AsyncIterator[Any]:
        consumer = AIOKafkaConsumer(
            **self._cluster.client_arguments(), auto_offset_reset="earliest", isolation_level="read_committed"
        )
        async with starting(consumer):
            consumer.assign(partitions)
        try:
            yield consumer
        finally:
            await stop(consumer)

    async def _unread(self, topic: str | None, group: str | None = None) -> int:
        if not (partitions := await self._partitions(topic)):
            return 0
        async with self._reading(partitions) as consumer:
            starts, ends = (
                await consumer.beginning_offsets(partitions),
                await consumer.end_offsets(partitions),
            )
        if group is not None:
            admin = await self._cluster.admin()
            commits = await admin.list_consumer_group_offsets(group, partitions=partitions)
            starts |= {each: max(starts[each], commit.offset) for each, commit in commits.items()}
        return sum(max(ends[each] - starts[each], 0) for each in partitions)

    async def state(self, place: Place) -> State:
        exists, can_create = bool(await self._partitions(place.address)), self._cluster.options.declare
        backlog = await self._unread(place.address, place.group) if exists else None
        if place.group is None:
            return State(exists, can_create, backlog)
        replays = replay_topic(place.address, place.group)
        letters = max(await self._unread(place.dead_letter) - await self._unread(replays), 0)
        if backlog is None:
            return State(exists, can_create, backlog, letters)
        backlog += await self._unread(replays, place.group)
        return State(exists, can_create, backlog, letters, await self._is_read(place.address, place.group))

    async def _is_read(self, topic: str, group: str) -> bool:
        """A service's channels share its group. While that rebalances, the members' topics are not told."""
        [described] = await (await self._cluster.admin()).describe_consumer_groups([group])
        told = [member["member_metadata"] for member in described.to_object()["groups"][0]["members"]]
        return any(
            not each or topic in ConsumerProtocolMemberMetadata.decode(each).subscription for each in told
        )

    async def watch(
        self, place: Place, *, from_start: bool, follow: bool, shared: bool, tell: Callable[[str], None]
    ) -> AsyncGenerator[Sequence[Record], None]:
        if follow:
            from_start |= await until_created(partial(self._partitions, place.address), place.address, tell)
        if not (partitions := await self._partitions(place.address)):
            return
        async with self._reading(partitions) as consumer:
            ends = await consumer.end_offsets(partitions)
            for partition, offset in (
                await consumer.beginning_offsets(partitions) if from_start else ends
            ).items():
                consumer.seek(partition, offset)
            yield []
            idle = 0
            while follow or any([await consumer.position(each) < ends[each] for each in partitions]):
                batches = await consumer.getmany(timeout_ms=_POLL_MS, max_records=_MAX_POLL_RECORDS)
                idle = 0 if batches or follow else idle + 1
                if idle > _MAX_IDLE_POLLS:
                    raise BrokerError(f"the broker has stopped sending {place.address!r}")
                for partition, records in batches.items():
                    yield [_message(each) for each in records if follow or each.offset < ends[partition]]

    def history(self, topic: str) -> AsyncGenerator[Sequence[Record], None]:
        return self.watch(Place(topic), from_start=True, follow=False, shared=False, tell=lambda _: None)

    async def groups(self, address: str) -> list[Place]:
        return groups_among(address, await (await self._cluster.admin()).list_topics())

    @asynccontextmanager
    async def dead_letters(self, place: Place) -> AsyncIterator["_Box"]:
        box = _Box(self, self._cluster, place)
        try:
            yield box
        finally:
            await box.close()


class _Box:
    def __init__(self, inspector: KafkaInspector, cluster: Cluster, place: Place) -> None:
        self._inspector = inspector
        self._cluster = cluster
        self._place = place
        self._replays = replay_topic(place.address, str(place.group))
        self._sender: KafkaSender | None = None

    async def read(self) -> AsyncIterator[Sequence[Seen]]:
        replayed = set()
        async for records in self._inspector.history(self._replays):
            replayed |= {dict(record.headers).get(_REPLAY_OF) for record in records}
        async for records in self._inspector.history(str(self._place.dead_letter)):
            yield [record for record in records if _mark(record) not in replayed]

    async def replay(self, letters: Sequence[Any], originals: Sequence[Message]) -> None:
        if self._sender is None:
            await self._cluster.ensure_topic(self._replays, dead_letters_of=self._place.address)
            self._sender = await KafkaSender.open(self._cluster, self._replays, Counter())
        marked = [
            replace(original, headers=[*original.headers, (_REPLAY_OF, _mark(letter))])
            for letter, original in zip(letters, originals, strict=True)
        ]
        for error in (await self._sender.send(marked)).values():
            raise BrokerError(f"cannot replay to {self._replays!r}: {describe(error)}") from error

    async def close(self) -> None:
        if self._sender is not None:
            await self._sender.close()


def _message(record: Any) -> Record:
    origin = {"partition": str(record.partition), "offset": str(record.offset)}
    return Record(record.headers, record.value, None, record.key, origin=origin, timestamp=record.timestamp)


def _mark(record: Record) -> bytes:
    """With its time, as a topic can be made anew."""
    return f"{record.origin['partition']}:{record.origin['offset']}:{record.timestamp}".encode()
