"""The client libraries alone, with the SDK or with no codec at all."""

import asyncio
from contextlib import asynccontextmanager

import aiormq
import confluent_kafka
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from cloudevents.core.bindings import kafka, rabbitmq

from benchmarks.sides import Side, pipeline
from benchmarks.sides.glue import JSON, from_kafka


class Sdk(Side):
    def encode(self, event):
        return kafka.to_binary(event, JSON)

    decode = staticmethod(from_kafka)


@asynccontextmanager
async def in_background(coroutine):
    task = asyncio.create_task(coroutine)
    yield
    task.cancel()


class Aiokafka(Side):
    @asynccontextmanager
    async def publishing(self):
        options = {"enable_idempotence": True, "max_batch_size": 512 * 1024}
        async with AIOKafkaProducer(bootstrap_servers=self.servers, **options) as self._producer:
            yield

    def _send(self, event):
        message = kafka.to_binary(event, JSON)
        return self._producer.send(
            self.address, message.value, message.key.encode(), headers=[*message.headers.items()]
        )

    async def publish_many(self, events):
        await pipeline(self._send, events)

    @asynccontextmanager
    async def consuming(self, handler):
        async def poll():
            while True:
                for records in (await consumer.getmany(timeout_ms=200, max_records=2000)).values():
                    for record in records:
                        await handler(from_kafka(record.headers, record.key, record.value))
                await consumer.commit()

        options = {"group_id": self.group, "auto_offset_reset": "earliest", "enable_auto_commit": False}
        async with (
            AIOKafkaConsumer(self.address, bootstrap_servers=self.servers, **options) as consumer,
            in_background(poll()),
        ):
            yield


class Confluent(Side):
    @asynccontextmanager
    async def publishing(self):
        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": self.servers, "enable.idempotence": True, "partitioner": "murmur2_random"}
            | {"linger.ms": 20, "queue.buffering.max.messages": 0, "delivery.report.only.error": True}
        )
        yield

    async def publish_many(self, events):
        for event in events:
            message = kafka.to_binary(event, JSON)
            self._producer.produce(self.address, message.value, message.key, headers=message.headers)
        assert not self._producer.flush(60)

    @asynccontextmanager
    async def consuming(self, handler):
        async def poll():
            while True:
                if records := consumer.consume(2000, 0.05):
                    for record in records:
                        await handler(from_kafka(record.headers(), record.key(), record.value()))
                    consumer.commit()
                await asyncio.sleep(0)

        consumer = confluent_kafka.Consumer(
            {"bootstrap.servers": self.servers, "group.id": self.group, "auto.offset.reset": "earliest"}
            | {"enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
        )
        consumer.subscribe([self.address])
        async with in_background(poll()):
            yield
        consumer.close()


class AiormqNoCodec(Side):
    """The same messages, encoded beforehand and never decoded, with cumulative acknowledgements."""

    def make(self, attributes, data):
        return attributes["type"], rabbitmq.to_binary(super().make(attributes, data), JSON)

    @asynccontextmanager
    async def publishing(self):
        async with aiormq.Connection(self.url) as connection:
            self._channel = await connection.channel()
            yield

    def publish(self, encoded):
        routing_key, message = encoded
        properties = aiormq.spec.Basic.Properties(
            message.content_type, headers=message.headers, delivery_mode=2
        )
        return self._channel.basic_publish(
            message.body,
            exchange=self.address,
            routing_key=routing_key,
            properties=properties,
            mandatory=True,
            wait=False,
        )

    @asynccontextmanager
    async def consuming(self, handler):
        event = next(self.shape.events(super().make))

        async def on_message(message):
            await handler(event)
            if message.delivery_tag % 250 == 0:
                await channel.basic_ack(message.delivery_tag, multiple=True, wait=False)

        async with aiormq.Connection(self.url) as connection:
            channel = await connection.channel(frame_buffer_size=1024)
            await channel.basic_qos(prefetch_count=2000)
            await channel.basic_consume(self.queue, on_message)
            yield
