"""An order waits for its approval. The profile alone picks the broker.

python examples/order_approval.py [channels/kafka.toml]
"""

import asyncio

from shop import APPROVED, CONFIRMED, PLACED, REQUESTED, place_and_approve_an_order, profile

from flowbridge import Bridge, Event, EventConsumer, EventPublisher, workflow_context

LIFECYCLE = "io.serverlessworkflow"


class ApprovalWorkflow:
    """Stands in for an engine, and like one knows only the two protocols. Its state is not durable."""

    def __init__(self, publisher: EventPublisher, consumer: EventConsumer) -> None:
        self._publisher = publisher
        self._waiting: dict[str, dict] = {}
        consumer.subscribe(self.start, PLACED)
        consumer.subscribe(self.resume, APPROVED)

    async def start(self, placed: Event) -> None:
        instance = f"approval-{placed.subject}"  # the same if the event comes again
        self._waiting[instance] = placed.data
        with workflow_context(instance):
            await self._emit(f"{LIFECYCLE}.workflow.started.v1", {"name": instance})
            with workflow_context(instance, "request-approval"):
                await self._emit(REQUESTED, placed.data)
            await self._emit(f"{LIFECYCLE}.workflow.suspended.v1", {"name": instance})

    async def resume(self, approved: Event) -> None:
        instance = approved.get_extension("flowinstanceid")
        order = self._waiting[instance]  # an unknown instance is retried, then dead-lettered
        with workflow_context(instance):
            await self._emit(f"{LIFECYCLE}.workflow.resumed.v1", {"name": instance})
            with workflow_context(instance, "confirm"):
                await self._emit(CONFIRMED, order | approved.data)
            await self._emit(f"{LIFECYCLE}.workflow.completed.v1", {"name": instance})
        del self._waiting[instance]

    async def _emit(self, type: str, data: dict) -> None:
        await self._publisher.publish(Event(type=type, source="/workflows/approval", data=data))


async def main() -> None:
    bridge = Bridge.from_file(profile())
    ApprovalWorkflow(bridge, bridge)
    async with bridge:
        await place_and_approve_an_order()


if __name__ == "__main__":
    asyncio.run(main())
