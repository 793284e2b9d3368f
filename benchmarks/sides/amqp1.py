"""proton's container and the CloudEvents SDK, glued by hand. The container has a thread to itself."""

import asyncio
from contextlib import asynccontextmanager, suppress

from cloudevents.core.bindings import amqp
from proton import Message
from proton.handlers import MessagingHandler
from proton.reactor import ApplicationEvent, AtLeastOnce, Container, EventInjector

from benchmarks.sides import Side
from benchmarks.sides.glue import JSON


class Client(MessagingHandler):
    """It sends as far as its credit goes, and accepts each message when its handler has returned."""

    def __init__(self, side, handler=None):
        super().__init__(prefetch=1000)
        self.side, self.handler = side, handler
        self.calls = EventInjector()
        self.loop = asyncio.get_running_loop()
        self.answer = self.loop.create_future()
        self.unsent, self.unconfirmed = iter(()), 0

    def on_start(self, event):
        side, container = self.side, event.container
        container.selectable(self.calls)
        url = side.url.replace("amqp1:", "amqp:")
        self.connection = container.connect(url, allowed_mechs="PLAIN", allow_insecure_mechs=True)
        if self.handler:
            self.link = container.create_receiver(self.connection, f"{side.address}::{side.queue}")
        else:
            self.link = container.create_sender(self.connection, side.address, options=AtLeastOnce())

    def on_link_opened(self, _):
        self.loop.call_soon_threadsafe(self.answer.set_result, None)

    def on_publish(self, event):
        self.unsent, self.unconfirmed = iter(event.subject), len(event.subject)
        self.on_sendable(event)

    def on_sendable(self, _):
        link, write = self.link, self.side.sdk_writer(amqp)
        for _, event in zip(range(link.credit), self.unsent, strict=False):
            parts = write(event, JSON)
            message = Message(parts.application_data)
            message.durable = message.inferred = True  # the second makes bytes a data section
            message.content_type = parts.properties["content-type"]
            message.properties = parts.application_properties
            link.send(message)

    def on_accepted(self, _):
        self.unconfirmed -= 1
        if not self.unconfirmed:
            self.loop.call_soon_threadsafe(self.answer.set_result, None)

    def on_rejected(self, event):
        self.loop.call_soon_threadsafe(self.answer.set_exception, OSError(event.delivery.remote.condition))

    def on_message(self, event):
        message = event.message
        parts = amqp.AMQPMessage(
            {"content-type": message.content_type}, message.properties, bytes(message.body)
        )
        # The trial's handler never waits, so it runs here, as a proton user's would, with no hop to the loop.
        with suppress(StopIteration):
            self.handler(amqp.from_amqp(parts, JSON)).send(None)

    def on_finish(self, _):
        self.connection.close()
        self.calls.close()

    @asynccontextmanager
    async def running(self):
        thread = asyncio.create_task(asyncio.to_thread(Container(self).run))
        try:
            await self.answer
            yield
        finally:
            self.calls.trigger(ApplicationEvent("finish"))
            await thread


class Glue(Side):
    def publishing(self):
        self.client = Client(self)
        return self.client.running()

    async def publish_many(self, events):
        self.client.answer = self.client.loop.create_future()
        self.client.calls.trigger(ApplicationEvent("publish", subject=events))
        await self.client.answer

    def consuming(self, handler):
        return Client(self, handler).running()
