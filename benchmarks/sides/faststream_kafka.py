"""FastStream and the SDK on Kafka."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import faststream_concurrent_aiokafka as concurrent
from cloudevents.core.bindings import kafka
from faststream import AckPolicy, confluent
from faststream.kafka import KafkaBroker, KafkaMessage, TestKafkaBroker, TopicPartition
from faststream.kafka.message import KafkaAckableMessage

from benchmarks.sides import FromThreads, Side, pipeline
from benchmarks.sides.glue import JSON, dispatcher, from_kafka

DURABLE = {"acks": "all", "enable_idempotence": True}
QUIET = {"logger": None, "apply_types": False}


async def as_parsed(message):
    return message.body


async def as_event(message):
    return event_in(message.raw_message)


def event_in(record):
    return from_kafka(record.headers, record.key, record.value)


class Tuned(Side):
    """No logger, no type casting, large batches, and a batch subscriber with a parser of its own."""

    def broker(self):
        return KafkaBroker(self.servers, **DURABLE, **QUIET, max_batch_size=512 * 1024, linger_ms=0)

    @asynccontextmanager
    async def publishing(self):
        self._write = self.sdk_writer(kafka)
        async with self.broker() as self._broker:
            yield

    def publish(self, event, no_confirm=False):
        message = self._write(event, JSON)
        headers = {name: value.decode() for name, value in message.headers.items()}
        key = message.key.encode()
        return self._broker.publish(
            message.value, self.address, key=key, headers=headers, no_confirm=no_confirm
        )

    async def publish_many(self, events):
        await pipeline(lambda event: self.publish(event, True), events)

    def subscriber(self, broker, partitions=(), **options):
        topics = () if partitions else (self.address,)
        return broker.subscriber(
            *topics, partitions=partitions, group_id=self.group, auto_offset_reset="earliest", **options
        )

    def parsed(self, records, consumer):
        return KafkaAckableMessage(records, records, consumer=consumer)

    def subscribe(self, broker, handle, partitions=()):
        async def parse(records):
            return self.parsed(records, subscriber.consumer)

        options = {"batch": True, "max_records": 2000, "parser": parse, "decoder": as_parsed}
        subscriber = self.subscriber(broker, partitions, ack_policy=AckPolicy.NACK_ON_ERROR, **options)

        @subscriber
        async def batch(records):
            await self.handle_batch(records, handle)

    async def handle_batch(self, records, handle):
        for record in records:
            await handle(event_in(record))

    @asynccontextmanager
    async def consuming(self, handler):
        broker = self.broker()
        self.subscribe(broker, dispatcher(self.shape, handler))
        async with self.running(broker):
            yield

    @asynccontextmanager
    async def running(self, broker):
        await broker.start()
        try:
            yield
        finally:
            await broker.stop()


class TunedConfluent(Tuned):
    def broker(self):
        return confluent.KafkaBroker(self.servers, **DURABLE, **QUIET, linger_ms=5)

    def parsed(self, records, consumer):
        return confluent.message.KafkaMessage(records, records, consumer=consumer, is_manual=True)

    async def handle_batch(self, records, handle):
        for record in records:
            await handle(from_kafka(record.headers(), record.key(), record.value()))


class ByPartition(Tuned):
    """FastStream's own way to keep order with concurrency: a subscriber for each partition."""

    def subscribe(self, broker, handle):
        for number in range(4):
            super().subscribe(broker, handle, [TopicPartition(self.address, number)])


class ByKey(Tuned):
    """Order by hand: each batch is split by key, and ends when its slowest key does."""

    async def handle_batch(self, records, handle):
        lanes = defaultdict(list)
        for record in records:
            lanes[record.key].append(record)
        await asyncio.gather(*(Tuned.handle_batch(self, lane, handle) for lane in lanes.values()))


class Concurrent(Tuned):
    """faststream-concurrent-aiokafka, which keeps no order."""

    def subscribe(self, broker, handle):
        broker.add_middleware(concurrent.KafkaConcurrentProcessingMiddleware)

        @self.subscriber(broker, ack_policy=AckPolicy.MANUAL, decoder=as_event)
        async def one(event):
            await handle(event)

    @asynccontextmanager
    async def running(self, broker):
        await concurrent.initialize_concurrent_processing(broker.context, 256, commit_batch_size=100)
        async with super().running(broker):
            yield
            await concurrent.stop_concurrent_processing(broker.context)


class Documented(Tuned):
    """FastStream's defaults, apart from durability."""

    def broker(self):
        return KafkaBroker(self.servers, **DURABLE)

    def subscribe(self, broker, handle):
        @self.subscriber(broker)
        async def one(message: KafkaMessage):
            await handle(event_in(message.raw_message))


class InMemory(Tuned):
    """FastStream's test broker, which calls the handler inside `publish`."""

    def subscribe(self, broker, handle):
        @self.subscriber(broker, decoder=as_event)
        async def one(event):
            await handle(event)

    @asynccontextmanager
    async def running(self, broker):
        self._write = self.sdk_writer(kafka)
        async with TestKafkaBroker(broker) as self._broker:
            yield

    @asynccontextmanager
    async def publishing(self):
        yield

    async def publish_many(self, events):
        for event in events:
            await self.publish(event)


class InMemoryDocumented(InMemory):
    broker = Documented.broker
    subscribe = Documented.subscribe


class TunedFromThreads(FromThreads, Tuned):
    pass
