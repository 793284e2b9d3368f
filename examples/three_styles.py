"""One order domain, coordinated three ways.

python examples/three_styles.py [channels/kafka.toml]

1. Choreography: each service reacts to the event before its own, and none knows the whole sequence.
2. A coded route: one handler holds the sequence. After a crash it runs again from the top.
3. A workflow: the engine holds the sequence, and after a crash goes on from the last step.
"""

import asyncio
from contextlib import AsyncExitStack
from tempfile import TemporaryDirectory
from uuid import uuid4

from dbos import DBOS
from shop import profile
from sqlalchemy import Connection

from flowbridge import Bridge, Event
from flowbridge.engines.dbos import DBOSEngine, emit
from flowbridge.sql import Store

PLACED = "com.acme.checkout.order-placed"
CAPTURED = "com.acme.payment.captured"
DISPATCHED = "com.acme.shipment.dispatched"
NOTIFIED = "com.acme.customer.notified"
TRIAGED = "com.acme.order.triaged"


def service(name: str) -> Bridge:
    """All services publish to `flow-out`. Each reads it as a group of its own."""
    return Bridge.from_file(profile(), service=name, incoming={"flow-out": {}})


def choreographed(name: str, reacts_to: str, announces: str, directory: str) -> Bridge:
    bridge = service(name)
    store = Store(bridge, f"sqlite:///{directory}/{name}.db")

    @bridge.on(reacts_to, channel="flow-out")
    @store.inbox(name).once
    def react(event: Event, transaction: Connection) -> None:
        # The service's own writes belong in this transaction too.
        store.publish(transaction, Event(type=announces, source=f"/{name}", subject=event.subject))

    return bridge


def classify(order: dict) -> str:
    return "high" if order["total"] > 1000 or order["first_order"] else "low"


def decide(risk: str) -> dict:
    return {"risk": risk, "decision": "review" if risk == "high" else "approve"}


def coded_route() -> Bridge:
    bridge = service("triage-route")

    @bridge.on(PLACED, channel="flow-out")
    async def triage(placed: Event) -> None:
        verdict = decide(classify(placed.data))
        # With the id of its cause, a repeat is a duplicate that an inbox can tell.
        await bridge.publish(
            Event(type=TRIAGED, source="/route", id=placed.id, subject=placed.subject, data=verdict)
        )

    return bridge


def workflow(directory: str) -> Bridge:
    bridge = service("triage-workflow")
    engine = DBOSEngine(bridge, channel="flow-out")
    classify_step, decide_step = engine.step()(classify), engine.step()(decide)

    @engine.workflow(start=PLACED)
    def triage(placed: Event) -> None:
        emit(TRIAGED, decide_step(classify_step(placed.data)), subject=placed.subject)

    DBOS(
        config={
            "name": "triage",
            "system_database_url": f"sqlite:///{directory}/dbos.db",
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    return bridge


async def main(directory: str) -> None:
    checkout, order = service("checkout"), uuid4().hex[:8]
    heard = asyncio.Queue[Event]()
    checkout.subscribe(heard.put, channel="flow-out")
    services = [
        choreographed("payments", PLACED, CAPTURED, directory),
        choreographed("shipping", CAPTURED, DISPATCHED, directory),
        choreographed("notifications", CAPTURED, NOTIFIED, directory),
        coded_route(),
        workflow(directory),
    ]
    reactions: dict[tuple[str, str], Event] = {}
    async with AsyncExitStack() as running, asyncio.timeout(90):
        await asyncio.gather(*map(running.enter_async_context, [checkout, *services]))
        data = {"total": 1250, "first_order": False}
        placed = Event(type=PLACED, source="/checkout", subject=order, correlationid=order, data=data)
        await checkout.publish_many([placed, placed])  # twice, as after a crash
        while len(reactions) < len(services):
            event = await heard.get()
            if event.subject == order and event.type != PLACED:
                first = reactions.setdefault((event.type, event.source), event)
                assert event.id == first.id, f"{event.source} acted twice"
                if event is first:
                    print(f"{event.source:<18} {event.type:<30} {event.data or ''}", flush=True)
        while await asyncio.to_thread(DBOS.list_workflows, status="PENDING"):  # it has its end to report
            await asyncio.sleep(0.05)
    by_route, by_workflow = (reactions[TRIAGED, source].data for source in ("/route", "/workflows/triage"))
    assert by_route == by_workflow == {"risk": "high", "decision": "review"}
    print(f"order {order} was paid, shipped and announced once; the route and the workflow agree")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        asyncio.run(main(directory))
        DBOS.destroy()
