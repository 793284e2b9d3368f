"""The contenders. All have the same durability, keys, queue type and event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cloudevents.core.v1.event import CloudEvent

from benchmarks.workload import Shape


@dataclass
class Side:
    """`publishing()` and `consuming(handler)` are async context managers. It publishes in the first."""

    url: str
    address: str
    group: str
    shape: Shape

    in_flight = 256  # more is slower with aiormq

    def __post_init__(self):
        pass

    @property
    def servers(self):
        return self.url.removeprefix("kafka://")

    @property
    def queue(self):
        return f"{self.address}.{self.group}"

    def make(self, attributes, data):
        return CloudEvent(attributes, data)

    def sdk_writer(self, binding):
        return binding.to_structured if self.shape.mode == "structured" else binding.to_binary

    async def publish_many(self, events):
        await self.publish_from(self.in_flight, events)

    async def publish_from(self, tasks, events):
        await publish_from_tasks(self.publish, events, tasks)


async def publish_from_tasks(publish, events, tasks):
    remaining = iter(events)

    async def keep_publishing():
        for event in remaining:
            await publish(event)

    await asyncio.gather(*(keep_publishing() for _ in range(tasks)))


def publish_from_threads(publish, events, threads):
    def publish_share(first):
        for event in events[first::threads]:
            publish(event)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(publish_share, range(threads)))


class FromThreads:
    """Makes an async side blocking, the usual way. Its `publish_many` stays as it is."""

    async def publish_from(self, tasks, events):
        if tasks == self.in_flight:
            return await super().publish_from(tasks, events)
        loop = asyncio.get_running_loop()

        def publish(event):
            asyncio.run_coroutine_threadsafe(self.publish(event), loop).result()

        await asyncio.to_thread(publish_from_threads, publish, events, tasks)


async def pipeline(send, events, in_flight=10_000):
    """For clients whose `send` returns a future of the confirmation."""
    confirmations = []
    for event in events:
        confirmations.append(await send(event))
        if len(confirmations) == in_flight:
            for confirmation in confirmations[: in_flight // 2]:
                await confirmation
            del confirmations[: in_flight // 2]
    for confirmation in confirmations:
        await confirmation
