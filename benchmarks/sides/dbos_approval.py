"""The approval as an async DBOS workflow, on PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager
from uuid import uuid4

from dbos import DBOS, SetWorkflowID

from benchmarks.sides.approval import ATTACHED, Approvals, ThroughTheBridge
from flowbridge.engines.dbos import DBOSEngine, emit_async, receive_async


async def check(order):
    return order["total"] > 0


class OnDBOS(Approvals):
    @asynccontextmanager
    async def launched(self):
        schema = f"bench_{uuid4().hex}"
        DBOS(
            config={
                "name": "bench",
                "system_database_url": self.url,
                "dbos_system_schema": schema,
                "log_level": "ERROR",
            }
        )
        DBOS.launch()
        yield
        await asyncio.to_thread(DBOS.destroy, workflow_completion_timeout_sec=5)


class Attached(OnDBOS, ThroughTheBridge):
    @asynccontextmanager
    async def running(self):
        engine = DBOSEngine(self.bridge)
        step = engine.step()(check)

        @engine.workflow(**ATTACHED)
        async def approval(placed):
            await step(placed.data)
            await emit_async("requested", placed.data)
            approved = await receive_async("approved")
            await step(placed.data)
            await emit_async("confirmed", placed.data | approved.data)

        async with self.bridge, self.launched():
            yield


class Reporting(Attached):
    lifecycle = True


class Bare(OnDBOS):
    def running(self):
        step = DBOS.step()(check)

        @DBOS.step()
        async def announce(type_, order):
            self.heard[type_, order["id"]].set()

        @DBOS.workflow()
        async def approval(order):
            await step(order)
            await announce("requested", order)
            approved = await DBOS.recv_async(timeout_seconds=3600)
            await step(order)
            await announce("confirmed", order | approved)
            await self.look_again()

        self._workflow = approval
        return self.launched()

    async def place(self, order):
        with SetWorkflowID(order["id"]):
            await DBOS.start_workflow_async(self._workflow, order)

    async def approve(self, order):
        await DBOS.send_async(order["id"], {"approved_by": "finance"}, idempotency_key="approved")

    async def look_again(self):
        pass


class Careful(Bare):
    """It asks DBOS what the adapter must ask, so that no event for a finished workflow goes unnoticed."""

    async def approve(self, order):
        assert await DBOS.list_workflows_async(workflow_ids=[order["id"]], load_output=False)
        await super().approve(order)

    async def look_again(self):
        assert await DBOS.recv_async(timeout_seconds=0) is None
