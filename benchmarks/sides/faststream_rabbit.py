"""FastStream and the SDK on RabbitMQ."""

from contextlib import asynccontextmanager

from cloudevents.core.bindings import rabbitmq
from faststream import AckPolicy
from faststream.rabbit import Channel, ExchangeType, RabbitBroker, RabbitExchange, RabbitMessage, RabbitQueue

from benchmarks.sides import FromThreads, Side
from benchmarks.sides.glue import JSON, dispatcher, from_rabbitmq


async def as_event(message):
    return from_rabbitmq(message.headers, message.content_type, message.body)


class Tuned(Side):
    """No logger, no type casting, many publishes in flight, a deep prefetch and a decoder of its own."""

    def broker(self):
        channel = Channel(prefetch_count=500, on_return_raises=True)
        return RabbitBroker(self.url, logger=None, apply_types=False, default_channel=channel)

    @asynccontextmanager
    async def publishing(self):
        self._write = self.sdk_writer(rabbitmq)
        self._exchange = RabbitExchange(self.address, ExchangeType.TOPIC, declare=False)
        async with self.broker() as self._broker:
            yield

    def publish(self, event):
        message = self._write(event, JSON)
        return self._broker.publish(
            message.body,
            exchange=self._exchange,
            routing_key=event.get_type(),
            headers=message.headers,
            content_type=message.content_type,
            persist=True,
        )

    def subscribe(self, broker, queue, handle):
        @broker.subscriber(queue, ack_policy=AckPolicy.NACK_ON_ERROR, decoder=as_event)
        async def one(event):
            await handle(event)

    @asynccontextmanager
    async def consuming(self, handler):
        async with self.broker() as broker:
            self.subscribe(broker, RabbitQueue(self.queue, declare=False), dispatcher(self.shape, handler))
            await broker.start()
            yield


class Documented(Tuned):
    """FastStream's defaults, apart from durability."""

    def broker(self):
        return RabbitBroker(self.url)

    def subscribe(self, broker, queue, handle):
        @broker.subscriber(queue)
        async def one(message: RabbitMessage):
            await handle(await as_event(message))


class TunedFromThreads(FromThreads, Tuned):
    pass
