"""The outbox and the inbox, with the memory broker."""

import asyncio
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory

from benchmarks.sides import Side
from flowbridge import Bridge, Event
from flowbridge.sql import Store, metadata


class Writing(Side):
    per_transaction = 100

    @asynccontextmanager
    async def prepared(self):
        self.bridge = Bridge(outgoing={"flow-in": {}})
        self.events = list(self.shape.events(Event))
        with TemporaryDirectory() as directory:
            self.store = Store(
                self.bridge, self.url if self.url.startswith("postgres") else f"sqlite:///{directory}/a.db"
            )
            metadata.drop_all(self.store.engine)
            self.store.create_tables()
            await self.set_up()
            yield self.work
            await self.bridge.stop()

    async def set_up(self):
        pass

    async def work(self):
        for start in range(0, len(self.events), self.per_transaction):
            with self.store.begin() as transaction:
                self.store.publish(transaction, *self.events[start : start + self.per_transaction])

    async def relay_all(self):
        await self.bridge.start()
        while self.bridge.health().outgoing["flow-out"].published < self.shape.count:
            await asyncio.sleep(0.005)


class WritingSingly(Writing):
    per_transaction = 1


class Relaying(Writing):
    async def set_up(self):
        await super().work()
        self.events = []

    async def work(self):
        await self.relay_all()


class Applying(Writing):
    async def set_up(self):
        async with self.bridge:
            await self.bridge.publish_many(self.events, channel="flow-in")

        @self.bridge.on()
        @self.store.inbox("bench").once
        def apply(event, transaction):
            self.store.publish(transaction, Event(type="applied", source="/bench", data=event.data))

    async def work(self):
        await self.relay_all()
