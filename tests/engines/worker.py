"""One scripted workflow on each engine, as a process that tests may kill.

It emits `test.requested`, then waits for each of the start event's `waits` and emits `test.got`. At the end
it raises if `fault` is set, and otherwise emits `test.done`.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from flowbridge import Bridge, Event

ATTACHED = {"start": "test.placed", "signals": "test.signal.*", "key": "subject"}


def dbos_config(directory):
    return {
        "name": "test",
        "application_version": "1",
        "system_database_url": f"sqlite:///{directory}/dbos.db",
        "notification_listener_polling_interval_sec": 0.02,
        "log_level": "CRITICAL",
    }


@asynccontextmanager
async def dbos(bridge, directory):
    from dbos import DBOS

    from flowbridge.engines.dbos import DBOSEngine, emit, receive

    engine = DBOSEngine(bridge)

    @engine.step()
    def check(order):
        if order.get("fault"):
            raise ValueError("card 4111 was declined")

    @engine.workflow(**ATTACHED)
    def order(placed):
        emit("test.requested", subject=placed.subject)
        for wait in placed.data["waits"]:
            emit("test.got", receive(wait).data, subject=placed.subject)
        check(placed.data)
        emit("test.done", subject=placed.subject)
        return {"card": "4111"}

    DBOS(config=dbos_config(directory))
    DBOS.launch()
    yield engine


@asynccontextmanager
async def dbos_async(bridge, directory):
    from dbos import DBOS

    from flowbridge.engines.dbos import DBOSEngine, emit_async, receive_async

    engine = DBOSEngine(bridge)

    @engine.step()
    async def check(order):
        if order.get("fault"):
            raise ValueError("card 4111 was declined")

    @engine.workflow(**ATTACHED)
    async def order(placed):
        await emit_async("test.requested", subject=placed.subject)
        for wait in placed.data["waits"]:
            await emit_async("test.got", (await receive_async(wait)).data, subject=placed.subject)
        await check(placed.data)
        await emit_async("test.done", subject=placed.subject)
        return {"card": "4111"}

    DBOS(config=dbos_config(directory))
    DBOS.launch()
    yield engine


@asynccontextmanager
async def temporal(bridge, directory):
    from datetime import timedelta

    from temporalio.client import Client
    from temporalio.worker import Worker

    from flowbridge.engines.temporal import TemporalEngine
    from tests.engines.temporal_workflows import Order, check

    client, queue = await Client.connect(os.environ["FLOWBRIDGE_TEST_TEMPORAL_URL"]), str(directory)
    engine = TemporalEngine(bridge, client, queue)
    engine.add("order", **ATTACHED)
    async with Worker(
        client,
        task_queue=queue,
        workflows=[Order],
        activities=[check],
        plugins=[engine.plugin],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        yield engine


@asynccontextmanager
async def langgraph(bridge, directory):
    from typing import TypedDict

    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, StateGraph

    from flowbridge.engines.langgraph import LangGraphEngine, aemit, emit, receive

    class State(TypedDict, total=False):
        subject: str
        waits: list[str]
        fault: bool
        card: str

    async def ask(state):
        await aemit("test.requested", subject=state["subject"])
        for wait in state["waits"]:
            await aemit("test.got", receive(wait).data, subject=state["subject"])

    def check(state):
        if state.get("fault"):
            raise ValueError("card 4111 was declined")
        emit("test.done", subject=state["subject"])
        return {"card": "4111"}

    graph = StateGraph(State).add_sequence([ask, check]).add_edge(START, "ask").compile()
    async with AsyncSqliteSaver.from_conn_string(f"{directory}/graph.db") as checkpointer:
        engine = LangGraphEngine(bridge, checkpointer)
        engine.add("order", graph, input=lambda event: event.data | {"subject": event.subject}, **ATTACHED)
        yield engine


class Crasher:
    """Kills the process once, after the broker has a marked order's emit and before the engine knows."""

    def __init__(self, directory):
        self._directory = directory

    async def publish(self, event):
        if event.type == "test.got" and event.data == "crash":
            marker = self._directory / f"crashed-{event.subject}"
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    async def close(self):
        pass


async def main(name, directory, settings):
    bridge = Bridge(**json.loads(settings))
    bridge.add_publisher(Crasher(Path(directory)))
    async with globals()[name](bridge, directory) as engine:

        @bridge.on("test.count")
        async def count(event):
            await bridge.publish(Event(type="test.counted", source="/test", data=dict(engine.outcomes)))

        await bridge.start()
        print("ready", flush=True)
        await bridge.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
