"""Order approvals, 16 at a time: a step, an emit, a wait for the reply, a step, and another emit.

The bare engine has a no-op step in place of each emit, and is started and signalled by direct calls.
"""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace
from uuid import uuid4

from benchmarks.sides import Side, publish_from_tasks
from flowbridge import Bridge, Event

ATTACHED = {"start": "placed", "signals": "approved", "key": "subject"}
WARM_UP = 16


class Approvals(Side):
    """`running()` is an async context manager, in which `place` and `approve` reach the engine."""

    @asynccontextmanager
    async def prepared(self):
        self.heard = defaultdict(asyncio.Event)
        events = replace(self.shape, count=self.shape.count + WARM_UP).events(Event)
        orders = [event.data | {"id": uuid4().hex} for event in events]
        async with self.running():
            await publish_from_tasks(self._see_through, orders[:WARM_UP], 16)
            yield lambda: publish_from_tasks(self._see_through, orders[WARM_UP:], 16)

    async def _see_through(self, order):
        await self.place(order)
        await self.heard["requested", order["id"]].wait()
        await self.approve(order)
        await self.heard["confirmed", order["id"]].wait()
        await self.wait_for_end(order)

    async def wait_for_end(self, order):
        pass


class ThroughTheBridge(Approvals):
    """Events come by `deliver` and go to the memory broker, so the figures hold no broker and no shop."""

    lifecycle = False

    def __post_init__(self):
        self.bridge = Bridge(lifecycle=self.lifecycle)

        @self.bridge.add_decorator
        def hear(event):
            if event.type in ("requested", "confirmed"):
                self.heard[event.type, event.data["id"]].set()
            return event

    async def place(self, order):
        await self._send("placed", order, order)

    async def approve(self, order):
        await self._send("approved", order, {"approved_by": "finance"})

    async def _send(self, type_, order, data):
        await self.bridge.deliver(Event(type=type_, source="/shop", subject=order["id"], data=data))
