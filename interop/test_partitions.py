import asyncio
import random
from collections import defaultdict

import pytest
from aiokafka import AIOKafkaConsumer

from flowbridge import Bridge
from interop.cases import described, event_of

ALPHABETS = ["abcdefghijklmnopqrstuvwxyz0123456789-", "äöüßéñøå", "ключ", "注文世界", "🌍📦✓x"]


def some_keys(count):
    """Of many lengths, since the hash takes four bytes at a time and treats the rest apart."""
    chance = random.Random(1)
    words = ("".join(chance.choices(chance.choice(ALPHABETS), k=chance.randrange(40))) for _ in range(count))
    return [f"{number}{word}" for number, word in enumerate(words)]


async def partitions_by_key(url, topic, keys):
    """Where the broker holds the records of each key, once it has two of each."""
    wanted, partitions = {key.encode() for key in keys}, defaultdict(list)
    broker, left = url.removeprefix("kafka://"), 2 * len(keys)
    consumer = AIOKafkaConsumer(topic, bootstrap_servers=broker, auto_offset_reset="earliest")
    async with consumer, asyncio.timeout(60):
        while left:
            record = await consumer.getone()
            if record.key in wanted:
                partitions[record.key.decode()].append(record.partition)
                left -= 1
    return partitions


@pytest.mark.pairs("kafka")
async def test_a_key_lands_on_the_same_partition_from_both_sides(pair):
    keys = some_keys(1000)
    for key in keys:
        pair.peer.order(mode="binary", **described("text", partitionkey=key))
    async with Bridge(pair.url, address=pair.from_peer, lifecycle=False) as bridge:
        await bridge.publish_many(event_of(described("text", partitionkey=key)) for key in keys)
    for _ in range(2 * len(keys)):  # later tests expect nothing to be waiting
        await asyncio.to_thread(pair.next_event)

    partitions = await partitions_by_key(pair.url, pair.from_peer, keys)
    assert {key: both for key, both in partitions.items() if both[0] != both[1]} == {}
    assert {both[0] for both in partitions.values()} == set(range(6))
