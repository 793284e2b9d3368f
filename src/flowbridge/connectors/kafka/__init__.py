"""Apache Kafka: an address is a topic, and a group is a consumer group."""

from collections import Counter, defaultdict
from typing import ClassVar

from flowbridge import wire
from flowbridge.connectors.kafka.cluster import Cluster
from flowbridge.connectors.kafka.feed import KafkaFeed
from flowbridge.connectors.kafka.inspector import KafkaInspector
from flowbridge.connectors.kafka.options import KafkaOptions
from flowbridge.connectors.kafka.sender import KafkaSender
from flowbridge.connectors.protocol import Receiver, Source
from flowbridge.settings import BrokerUrl, Table


class KafkaConnector:
    Options: ClassVar[type[Table]] = KafkaOptions
    binding: ClassVar[wire.Binding] = wire.KAFKA

    def __init__(self, url: BrokerUrl, options: KafkaOptions) -> None:
        self._cluster = Cluster(url, options)
        self._suspects: defaultdict[str, Counter[int]] = defaultdict(Counter)

    async def ping(self) -> None:
        await self._cluster.ping()

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> KafkaSender:
        await self._cluster.ensure_topic(address, dead_letters_of=dead_letters_of)
        return await KafkaSender.open(self._cluster, address, self._suspects[address])

    async def subscribe(self, source: Source, receiver: Receiver) -> KafkaFeed:
        topics = await self._cluster.topics_for(source.address, source.group)
        feed = KafkaFeed(self._cluster, source, receiver)
        await feed.open(topics)
        return feed

    def inspector(self) -> KafkaInspector:
        return KafkaInspector(self._cluster)

    async def close(self) -> None:
        await self._cluster.close()
