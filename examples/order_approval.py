"""An order waits for its approval. The profile alone picks the broker.

python examples/order_approval.py [channels/kafka.toml]
"""

import asyncio
import sys
from pathlib import Path
from uuid import uuid4

from flowbridge import Bridge, Event, EventConsumer, EventPublisher, workflow_context

MEMORY = Path(__file__).parent.parent / "channels" / "memory.toml"
LIFECYCLE = "io.serverlessworkflow"


class ApprovalWorkflow:
    """Stands in for an engine, and like one knows only the two protocols. Its state is not durable."""

    def __init__(self, publisher: EventPublisher, consumer: EventConsumer) -> None:
        self._publisher = publisher
        self._waiting: dict[str, dict] = {}
        consumer.subscribe(self.start, "com.acme.order.placed")
        consumer.subscribe(self.resume, "com.acme.order.approved")

    async def start(self, placed: Event) -> None:
        instance = f"approval-{placed.subject}"  # the same if the event comes again
        self._waiting[instance] = placed.data
        with workflow_context(instance):
            await self._emit(f"{LIFECYCLE}.workflow.started.v1", {"name": instance})
            with workflow_context(instance, "request-approval"):
                await self._emit("com.acme.order.approval-requested", placed.data)
            await self._emit(f"{LIFECYCLE}.workflow.suspended.v1", {"name": instance})

    async def resume(self, approved: Event) -> None:
        instance = approved.get_extension("flowinstanceid")
        order = self._waiting[instance]  # an unknown instance is retried, then dead-lettered
        with workflow_context(instance):
            await self._emit(f"{LIFECYCLE}.workflow.resumed.v1", {"name": instance})
            with workflow_context(instance, "confirm"):
                await self._emit("com.acme.order.confirmed", order | approved.data)
            await self._emit(f"{LIFECYCLE}.workflow.completed.v1", {"name": instance})
        del self._waiting[instance]

    async def _emit(self, type: str, data: dict) -> None:
        await self._publisher.publish(Event(type=type, source="/workflows/approval", data=data))


def show(channel: str, event: Event) -> None:
    instance = event.get_extension("flowinstanceid") or "-"
    print(f"{channel:<19} {event.type:<45} {instance:<18} {event.data}", flush=True)


async def main(profile: str | Path) -> None:
    order_id = uuid4().hex[:8]
    confirmed, completed = asyncio.Event(), asyncio.Event()

    engine = Bridge.from_file(profile)

    @engine.on("com.acme.*")
    async def arrived(event: Event) -> None:
        show("flow-in", event)

    ApprovalWorkflow(engine, engine)

    # The shop is another service: it writes to the engine's inbox, and reads what the engine publishes.
    shop = Bridge.from_file(
        profile, service="shop", outgoing={"flow-in": {}}, incoming={"flow-out": {}, "flow-lifecycle-out": {}}
    )

    def is_ours(event: Event) -> bool:  # a real broker may still hold the events of earlier runs
        return event.get_extension("flowinstanceid") == f"approval-{order_id}"

    @shop.on(channel="flow-out")
    async def domain(event: Event) -> None:
        if not is_ours(event):
            return
        show("flow-out", event)
        if event.type == "com.acme.order.confirmed":
            confirmed.set()
        else:  # published inside a handler, the reply inherits flowinstanceid
            reply = Event(type="com.acme.order.approved", source="/shop", data={"approved_by": "finance"})
            await shop.publish(reply, channel="flow-in")

    @shop.on(channel="flow-lifecycle-out")
    async def lifecycle(event: Event) -> None:
        if is_ours(event):
            show("flow-lifecycle-out", event)
            if event.type.endswith("completed.v1"):
                completed.set()

    async with engine, shop, asyncio.timeout(60):
        order = {"order": order_id, "total": "249.90"}
        placed = Event(type="com.acme.order.placed", source="/shop", subject=order_id, data=order)
        await shop.publish(placed, channel="flow-in")
        await confirmed.wait()
        await completed.wait()
    print(f"order {order_id} is approved, and its workflow has completed")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else MEMORY))
