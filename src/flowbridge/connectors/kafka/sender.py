"""Sends batches of messages to one topic."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

from aiokafka import AIOKafkaProducer, errors
from murmurhash2 import murmurhash2

from flowbridge.connectors.kafka.cluster import Cluster, starting, stop
from flowbridge.errors import MessageRefused, describe
from flowbridge.wire import Message

_JAVA_SEED = 0x9747B28C
_BATCH_BYTES = 512 * 1024
_REFUSALS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.CorruptRecordException,
    errors.UnknownError,  # aiokafka has no name for INVALID_RECORD
)


def partition_of(key: bytes, partitions: int) -> int:
    """The partition that Java's producer picks for a key."""
    return (murmurhash2(key, _JAVA_SEED) & 0x7FFFFFFF) % partitions


class KafkaSender:
    max_sends = 1  # aiokafka has one request under way per broker in any case

    def __init__(self, producer: AIOKafkaProducer, topic: str, suspects: Counter[int]) -> None:
        self._producer = producer
        self._topic = topic
        self._suspects = suspects

    @classmethod
    async def open(cls, cluster: Cluster, topic: str, suspects: Counter[int]) -> Self:
        """`suspects` outlasts the sender. It counts, by partition, the next records to send one by one."""
        producer = AIOKafkaProducer(
            **cluster.client_arguments(),
            acks="all",
            enable_idempotence=True,
            compression_type=cluster.options.compression,
            # The topic's limit applies to a whole batch.
            max_batch_size=min(_BATCH_BYTES, await cluster.max_message_bytes(topic) // 2),
        )
        async with starting(producer):
            await producer.partitions_for(topic)
        return cls(producer, topic, suspects)

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        partitions = len(await self._producer.partitions_for(self._topic))
        suspected = [
            partition for partition, count in self._suspects.items() if count and partition < partitions
        ]
        for_keyless = suspected[0] if suspected else random.randrange(partitions)
        shares: dict[int, list[int]] = {}
        for index, message in enumerate(messages):
            partition = for_keyless if message.key is None else partition_of(message.key, partitions)
            shares.setdefault(partition, []).append(index)
        failures: dict[int, Exception] = {}
        sends = [
            self._send_share(messages, share, partition, failures) for partition, share in shares.items()
        ]
        await (sends[0] if len(sends) == 1 else asyncio.gather(*sends))
        return failures

    async def _send_share(
        self, messages: Sequence[Message], share: list[int], partition: int, failures: dict[int, Exception]
    ) -> None:
        """One batch at a time, so that nothing overtakes a batch that fails."""
        while share:
            batch, suspect = self._producer.create_batch(), self._suspects[partition] > 0
            for index in share[:1] if suspect else share:
                message = messages[index]
                if not batch.append(
                    timestamp=None, key=message.key, value=message.body, headers=message.headers
                ):
                    break
            count = batch.record_count()
            try:
                await (await self._producer.send_batch(batch, self._topic, partition=partition))
            except errors.TopicAuthorizationFailedError:
                failures.update(
                    dict.fromkeys(share, MessageRefused(f"this login may not write to {self._topic!r}"))
                )
                return
            except Exception as error:
                refused = isinstance(error, _REFUSALS)
                if not refused or count > 1:
                    # A refusal leaves a gap in the sequence numbers, so it takes a new producer to go on.
                    self._suspects[partition] += count if refused else 0
                    failures.update(dict.fromkeys(share, error))
                    return
                failures[share[0]] = self._refusal(error)
            self._suspects[partition] -= suspect
            share = share[count:]

    def _refusal(self, error: Exception) -> MessageRefused:
        unnamed = isinstance(error, errors.UnknownError)
        cause = "it may be invalid there, as a compacted topic needs a key" if unnamed else describe(error)
        return MessageRefused(f"the topic {self._topic!r} refused it: {cause}")

    async def close(self) -> None:
        await stop(self._producer)
