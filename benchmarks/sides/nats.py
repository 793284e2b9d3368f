"""nats-py with the SDK, whose HTTP binding writes the same headers as the NATS one."""

from contextlib import asynccontextmanager, suppress

import nats
from cloudevents.core.bindings import http
from nats.js.api import AckPolicy, ConsumerConfig

from benchmarks.sides import Side, pipeline
from benchmarks.sides.glue import JSON
from benchmarks.sides.raw import in_background


class Glue(Side):
    """Pipelined publishes, and one acknowledgement for each batch."""

    @asynccontextmanager
    async def publishing(self):
        async with await nats.connect(self.url) as client:
            self._jetstream = client.jetstream()
            yield

    def _send(self, event):
        message = http.to_binary(event, JSON)
        return self._jetstream.publish_async(self.address, message.body, headers=message.headers)

    async def publish_many(self, events):
        await pipeline(self._send, events, in_flight=2000)

    @asynccontextmanager
    async def consuming(self, handler):
        async def poll():
            while True:
                with suppress(TimeoutError):
                    batch = await subscription.fetch(500)
                    for message in batch:
                        await handler(http.from_http(http.HTTPMessage(message.headers, message.data), JSON))
                    await batch[-1].ack()

        config = ConsumerConfig(ack_policy=AckPolicy.ALL, max_ack_pending=10_000)
        async with await nats.connect(self.url) as client:
            subscription = await client.jetstream().pull_subscribe(self.address, self.group, config=config)
            async with in_background(poll()):
                yield
