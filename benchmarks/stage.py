"""Gives each trial the same topology and backlog, and clears them away."""

from contextlib import AsyncExitStack, asynccontextmanager
from uuid import uuid4

import aiormq
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.sides.bridge import Flowbridge
from flowbridge import Event

GROUP = "bench"


@asynccontextmanager
async def staged(url, shape, *, backlog):
    """A topic of four partitions, or an exchange with a quorum queue, perhaps filled with the events."""
    address = f"bench-{uuid4().hex[:12]}"
    async with AsyncExitStack() as stack:
        if url.startswith("kafka"):
            await stack.enter_async_context(_topic(url, address))
        elif url.startswith("amqp:"):
            await stack.enter_async_context(_queue(url, address))
        elif url.startswith(("amqp1", "nats", "pulsar")):
            # Consuming once makes the connector's own topology, which goes with its broker.
            async with Flowbridge(url, address, GROUP, shape).consuming(print):
                pass
        if backlog:
            filler = Flowbridge(url, address, GROUP, shape)
            async with filler.publishing():
                await filler.publish_many(shape.events(Event))
        yield address


@asynccontextmanager
async def _topic(url, address):
    admin = AIOKafkaAdminClient(bootstrap_servers=url.removeprefix("kafka://"))
    await admin.start()
    await admin.create_topics([NewTopic(address, 4, 1, topic_configs={"file.delete.delay.ms": "0"})])
    try:
        yield
    finally:
        await admin.delete_topics([address, f"{address}.{GROUP}.dlq"])
        await admin.close()


@asynccontextmanager
async def _queue(url, address):
    queues = [f"{address}.{GROUP}", f"{address}.{GROUP}.dlq", f"{address}:unclaimed"]
    async with aiormq.Connection(f"{url}?heartbeat=0") as connection:
        channel = await connection.channel()
        await channel.exchange_declare(address, exchange_type="topic", durable=True)
        for queue in queues:
            arguments = {"x-queue-type": "quorum", "x-single-active-consumer": True}
            await channel.queue_declare(queue, durable=True, arguments=arguments)
        await channel.queue_bind(queues[0], address, "#")
        try:
            yield
        finally:
            for queue in queues:
                await channel.queue_delete(queue)
