"""The order approval on Temporal, with a development server.

python examples/temporal_approval.py [channels/kafka.toml]

It runs the `temporal` program on the PATH. Without one, Temporal's SDK downloads it.
"""

import asyncio
import shutil
from datetime import timedelta

from temporalio import workflow
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Worker

from flowbridge import Bridge, Event
from flowbridge.engines.temporal import TemporalEngine, emit, receive

with workflow.unsafe.imports_passed_through():
    from shop import APPROVED, CONFIRMED, PLACED, REQUESTED, place_and_approve_an_order, profile


@workflow.defn
class Approval:
    @workflow.run
    async def run(self, placed: Event) -> None:
        await emit(REQUESTED, placed.data)
        approved = await receive(APPROVED, timeout=timedelta(days=7))
        await emit(CONFIRMED, placed.data | approved.data)


async def main() -> None:
    server = await WorkflowEnvironment.start_local(
        dev_server_existing_path=shutil.which("temporal"), dev_server_log_level="error"
    )
    async with server:
        bridge = Bridge.from_file(profile())
        engine = TemporalEngine(bridge, server.client, "orders")
        engine.add(Approval.run, start=PLACED, signals=APPROVED, key="subject")
        async with (
            bridge,
            Worker(server.client, task_queue="orders", workflows=[Approval], plugins=[engine.plugin]),
        ):
            await place_and_approve_an_order()


if __name__ == "__main__":
    asyncio.run(main())
