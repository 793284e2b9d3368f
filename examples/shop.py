"""The other side of each order approval: it places an order, approves it, and checks what comes back."""

import asyncio
import sys
from pathlib import Path
from uuid import uuid4

from flowbridge import Bridge, Event

MEMORY = Path(__file__).parent.parent / "channels" / "memory.toml"

PLACED = "com.acme.order.placed"
REQUESTED = "com.acme.order.approval-requested"
APPROVED = "com.acme.order.approved"
CONFIRMED = "com.acme.order.confirmed"


def profile() -> str | Path:
    return sys.argv[1] if len(sys.argv) > 1 else MEMORY


def show(channel: str, event: Event) -> None:
    instance = event.get_extension("flowinstanceid") or "-"
    data = "" if channel == "flow-lifecycle-out" else event.data
    print(f"{channel:<19} {event.type:<56} {instance:<18} {data}", flush=True)


async def place_and_approve_an_order() -> None:
    # It is another service: it writes to the engine's inbox, and reads what the engine publishes.
    shop = Bridge.from_file(
        profile(),
        service="shop",
        outgoing={"flow-in": {}},
        incoming={"flow-out": {}, "flow-lifecycle-out": {}},
    )
    order = {"order": uuid4().hex[:8], "total": "249.90"}
    confirmed, completed = asyncio.Queue[dict](), asyncio.Event()

    def is_ours(event: Event) -> bool:  # a real broker may still hold the events of earlier runs
        return order["order"] in (event.get_extension("flowinstanceid") or "")

    async def send(event: Event) -> None:
        show("flow-in", shop.prepare(event, channel="flow-in")[0])
        await shop.publish(event, channel="flow-in")

    @shop.on(channel="flow-out")
    async def domain(event: Event) -> None:
        if is_ours(event):
            show("flow-out", event)
            if event.type == REQUESTED:  # published inside a handler, the reply inherits flowinstanceid
                await send(Event(type=APPROVED, source="/shop", data={"approved_by": "finance"}))
            elif event.type == CONFIRMED:
                confirmed.put_nowait(event.data)

    @shop.on(channel="flow-lifecycle-out")
    async def lifecycle(event: Event) -> None:
        if is_ours(event):
            show("flow-lifecycle-out", event)
            if event.type.endswith("workflow.completed.v1"):
                completed.set()

    async with shop, asyncio.timeout(60):
        await send(Event(type=PLACED, source="/shop", subject=order["order"], data=order))
        outcome = await confirmed.get()
        await completed.wait()
    assert outcome == order | {"approved_by": "finance"}, outcome
    print(f"order {order['order']} is approved, and its workflow has completed")
