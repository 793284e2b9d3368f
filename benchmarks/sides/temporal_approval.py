"""The approval on Temporal's development server."""

from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from benchmarks.sides.approval import ATTACHED, Approvals, ThroughTheBridge
    from flowbridge import Event
    from flowbridge.engines.temporal import TemporalEngine, emit, receive


@activity.defn
async def check(order: dict) -> bool:
    return order["total"] > 0


def call(name, *args):
    return workflow.execute_activity(name, args=args, start_to_close_timeout=timedelta(seconds=10))


@workflow.defn
class Approval:
    @workflow.run
    async def run(self, placed: Event) -> None:
        await call("check", placed.data)
        await emit("requested", placed.data)
        approved = await receive("approved")
        await call("check", placed.data)
        await emit("confirmed", placed.data | approved.data)


@workflow.defn
class BareApproval:
    approved = None

    @workflow.signal
    def approve(self, approved: dict) -> None:
        self.approved = approved

    @workflow.run
    async def run(self, order: dict) -> None:
        await call("check", order)
        await call("announce", "requested", order)
        await workflow.wait_condition(lambda: self.approved is not None)
        await call("check", order)
        await call("announce", "confirmed", order | self.approved)


class Attached(ThroughTheBridge):
    @asynccontextmanager
    async def running(self):
        self._client = await Client.connect(self.url)
        engine = TemporalEngine(self.bridge, self._client, self.address)
        engine.add(Approval.run, **ATTACHED)
        parts = {"workflows": [Approval], "activities": [check], "plugins": [engine.plugin]}
        async with self.bridge, Worker(self._client, task_queue=self.address, **parts):
            yield

    async def wait_for_end(self, order):
        await self._client.get_workflow_handle(f"Approval:{order['id']}").result()


class Reporting(Attached):
    lifecycle = True


class Bare(Approvals):
    @asynccontextmanager
    async def running(self):
        @activity.defn
        async def announce(type_: str, order: dict) -> None:
            self.heard[type_, order["id"]].set()

        self._client = await Client.connect(self.url)
        async with Worker(
            self._client, task_queue=self.address, workflows=[BareApproval], activities=[check, announce]
        ):
            yield

    async def place(self, order):
        await self._client.start_workflow(BareApproval.run, order, id=order["id"], task_queue=self.address)

    async def approve(self, order):
        await self._client.get_workflow_handle(order["id"]).signal("approve", {"approved_by": "finance"})

    async def wait_for_end(self, order):
        await self._client.get_workflow_handle(order["id"]).result()
