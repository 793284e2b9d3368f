"""flowbridge, with its default settings."""

from contextlib import asynccontextmanager

from benchmarks.sides import Side, publish_from_threads
from flowbridge import Bridge, Event, wire


class Flowbridge(Side):
    def __post_init__(self):
        # The prefix is the only one that the SDK reads on RabbitMQ; both sides get the same messages.
        prefix = "ce-" if self.url.startswith("amqp:") else None
        self.bridge = Bridge(
            self.url,
            service=self.group,
            mode=self.shape.mode,
            header_prefix=prefix,
            incoming={"flow-in": {"address": self.address}},
            outgoing={"flow-out": {"address": self.address}},
            **self.more_settings(),
        )
        self.publish, self.publish_many = self.bridge.publish, self.bridge.publish_many

    def more_settings(self):
        return {}

    def make(self, attributes, data):
        return super().make(attributes, data) if self.shape.sdk_events else Event(attributes, data)

    def encode(self, event):
        return wire.encode(event)

    def decode(self, headers, key, value):
        return wire.decode(wire.Message(headers, value, None, key))

    @asynccontextmanager
    async def publishing(self):
        if self.bridge.health().running:
            yield
        else:
            async with self.bridge:
                yield

    @asynccontextmanager
    async def consuming(self, handler):
        if self.shape.handler == "churn":
            handler = self._with_churn(handler)
        for number in range(self.shape.types):
            self.bridge.subscribe(handler, self.shape.type_of(number))
        async with self.bridge:
            yield

    def _with_churn(self, handler):
        waiting = [self.bridge.subscribe(handler, f"reply.{number}") for number in range(10_000)]

        async def churn(event):
            number = event.data["number"]
            waiting[number % 10_000].cancel()
            waiting[number % 10_000] = self.bridge.subscribe(handler, f"reply.{number + 10_000}")
            await handler(event)

        return churn


class Blocking(Flowbridge):
    """Threads take the place of tasks. The trial's own loop has nothing else to do, so it may block."""

    def __post_init__(self):
        super().__post_init__()
        del self.publish_many

    @asynccontextmanager
    async def publishing(self):
        with self.bridge.blocking:
            yield

    async def publish_many(self, events):
        self.bridge.blocking.publish_many(events)

    async def publish_from(self, tasks, events):
        publish_from_threads(self.bridge.blocking.publish, events, tasks)
