"""pulsar-client and the CloudEvents SDK, glued by hand. The SDK's Kafka binding gives the same properties."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pulsar
from cloudevents.core.bindings import kafka

from benchmarks.sides import Side
from benchmarks.sides.glue import JSON, dispatcher, from_kafka


class Glue(Side):
    """The blocking client, with callbacks for confirmations and batches by key."""

    in_flight = 2000

    @asynccontextmanager
    async def connected(self):
        client = pulsar.Client(self.url, logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error))
        try:
            yield client
        finally:
            await asyncio.to_thread(client.close)

    @asynccontextmanager
    async def publishing(self):
        async with self.connected() as client:
            self.producer = await asyncio.to_thread(
                client.create_producer,
                self.address,
                batching_enabled=True,
                batching_type=pulsar.BatchingType.KeyBased,
                max_pending_messages=self.in_flight,
                block_if_queue_full=True,
            )
            yield

    async def publish_many(self, events):
        await asyncio.to_thread(self._publish_many, events)

    def _publish_many(self, events):
        write, results = self.sdk_writer(kafka), []

        def confirmed(result, _):
            results.append(result)

        for event in events:
            message = write(event, JSON)
            self.producer.send_async(message.value, confirmed, message.headers, message.key)
        self.producer.flush()
        assert all(result == pulsar.Result.Ok for result in results)

    @asynccontextmanager
    async def consuming(self, handler):
        handle = dispatcher(self.shape, handler)

        async def consume():
            while True:
                for message in await asyncio.to_thread(consumer.batch_receive):
                    headers = {name: value.encode() for name, value in message.properties().items()}
                    await handle(from_kafka(headers, message.partition_key(), message.data()))
                    consumer.acknowledge(message)

        async with self.connected() as client:
            consumer = await asyncio.to_thread(
                client.subscribe,
                self.address,
                self.group,
                pulsar.ConsumerType.KeyShared,
                initial_position=pulsar.InitialPosition.Earliest,
                batch_receive_policy=pulsar.ConsumerBatchReceivePolicy(500, 10 * 1024 * 1024, 10),
                batch_index_ack_enabled=True,
            )
            task = asyncio.create_task(consume())
            try:
                yield
            finally:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
