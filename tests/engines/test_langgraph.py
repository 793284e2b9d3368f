import asyncio
import operator
import sqlite3
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from flowbridge import Bridge, Event, FlowbridgeError, SettingsError
from flowbridge.engines import Outcome
from flowbridge.engines.langgraph import LangGraphEngine, aemit, emit, receive
from flowbridge.sql import Store
from flowbridge.testing import Harness

THREAD = {"configurable": {"thread_id": "order-1"}}


class State(TypedDict):
    got: Annotated[list, operator.add]


def event(type, data=None):
    return Event(type=type, source="/s", data=data, flowinstanceid="order-1")


def placed():
    return event("placed", {"got": []})


def waits_for(type):
    return lambda state: {"got": [receive(type).data]}


def sequence(**nodes):
    return StateGraph(State).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def attached(builder, saver=None, bridge=None, **options):
    saver = saver or InMemorySaver()
    engine, graph = LangGraphEngine(bridge or Bridge(), saver, **options), builder.compile(saver)
    engine.add("order", graph, start="placed", signals="signal.*")
    return engine, graph


async def test_parallel_nodes_and_subgraphs_each_get_their_event():
    builder = StateGraph(State).add_node("a", waits_for("signal.a"))
    builder.add_node("b", sequence(inner=waits_for("signal.b")).compile()).add_node(
        "c", lambda state: {"got": ["c"]}
    )
    for name in "abc":
        builder.add_edge(START, name)
    engine, graph = attached(builder)
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(placed(), event("signal.b", "b"), event("signal.a", "a"))
    assert sorted((await graph.aget_state(THREAD)).values["got"]) == ["a", "b", "c"]
    assert engine.outcomes == {"started": 1, "delivered": 2}
    assert len(harness.published("*.workflow.completed.v1")) == 1


async def test_an_interrupt_of_your_own_is_answered_by_resume_and_kept_events_follow():
    engine, graph = attached(
        sequence(ask=lambda state: {"got": [interrupt("sure?")]}, wait=waits_for("signal.a"))
    )
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(placed(), event("signal.a", "a"))
        assert engine.outcomes == {"started": 1, "kept": 1}
        await engine.resume("order-1", Command(resume="yes"))
    assert (await graph.aget_state(THREAD)).values == {"got": ["yes", "a"]}
    assert {
        state.config["configurable"]["checkpoint_ns"] async for state in graph.aget_state_history(THREAD)
    } == {""}


class Unsteady(InMemorySaver):
    """Fails its nth write, and every one after it until the next read of our record."""

    def __init__(self, failing):
        super().__init__()
        self.left = failing

    def _count(self):
        self.left -= 1
        if -100 < self.left < 0:
            raise ConnectionError("the database is away")

    async def aget(self, config):
        self.left = -100 if self.left < 0 else self.left
        return await super().aget(config)

    async def aput(self, *arguments):
        self._count()
        return await super().aput(*arguments)

    async def aput_writes(self, *arguments):
        self._count()
        return await super().aput_writes(*arguments)


@pytest.mark.parametrize("failing", range(20))
async def test_whichever_write_fails_a_retry_gives_the_same_result(failing):
    async def both(state):
        await aemit("requested")
        return {"got": [receive("signal.a").data, receive("signal.a").data]}

    engine, graph = attached(sequence(both=both, last=waits_for("signal.b")), Unsteady(failing))
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(placed(), event("signal.a", 1), event("signal.b", 3), event("signal.a", 2))
    assert (await graph.aget_state(THREAD)).values == {"got": [1, 2, 3]}
    assert len({each.id for each in harness.published("requested")}) == 1
    assert harness.published("*.workflow.completed.v1")
    assert not harness.dead_letters() + harness.published("*.workflow.faulted.v1")


async def test_replicas_on_postgresql_run_a_thread_one_at_a_time(postgres):
    runs, has_asked = [], asyncio.Event()

    async def ask(state):
        runs.append("ask")
        has_asked.set()
        await asyncio.sleep(0.2)  # the reply reaches the other replica meanwhile

    builder = sequence(ask=ask, wait=waits_for("signal.a"))
    async with (
        AsyncPostgresSaver.from_conn_string(postgres) as first,
        AsyncPostgresSaver.from_conn_string(postgres) as second,
    ):
        await first.setup()
        with pytest.raises(SettingsError, match="lock="):
            attached(builder, first)
        (one, graph), (other, _) = (
            attached(builder, saver, bridge, lock=Store(bridge, postgres).lock)
            for saver, bridge in ((first, Bridge()), (second, Bridge()))
        )
        async with one.bridge, other.bridge:
            starting = asyncio.create_task(one.bridge.deliver(placed()))
            await has_asked.wait()
            assert await other.signal("order-1", reply := event("signal.a", "a")) is Outcome.DELIVERED
            assert await one.signal("order-1", reply) is Outcome.DUPLICATE
            await starting
        assert (runs, (await graph.aget_state(THREAD)).values) == (["ask"], {"got": ["a"]})


def test_a_checkpointer_that_cannot_be_awaited_is_refused():
    with (
        SqliteSaver.from_conn_string(":memory:") as saver,
        pytest.raises(SettingsError, match="AsyncSqliteSaver"),
    ):
        LangGraphEngine(Bridge(), saver)


async def test_a_node_that_is_retried_and_resumed_sends_each_emit_once():
    failures = [ConnectionError()]

    async def node(state):
        await aemit("requested")
        if failures:
            raise failures.pop()
        for _ in range(2):
            await aemit("got", receive("signal.a").data)
        with pytest.raises(FlowbridgeError, match="await aemit"):
            emit("never")

    policy = RetryPolicy(initial_interval=0.001, jitter=False)
    engine, _ = attached(StateGraph(State).add_node(node, retry_policy=policy).add_edge(START, "node"))
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"), event("signal.a", 1), event("signal.a", 2))
    emitted = harness.published(channel="flow-out")
    assert [(each.type, each.data) for each in emitted] == [("requested", None), ("got", 1), ("got", 2)]
    assert harness.published("*.workflow.completed.v1")


@pytest.mark.parametrize("node", [lambda state: state["missing"], lambda state: {"got": "not a list"}])
async def test_an_error_in_a_node_or_a_reducer_faults_the_instance_and_is_logged(node, caplog):
    engine, _ = attached(sequence(node=node))
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(placed())
    assert len(harness.published("*.workflow.faulted.v1")) == 1
    assert "'order-1' has faulted\nTraceback" in caplog.text


def test_a_graph_with_breakpoints_is_refused():
    graph = sequence(pay=waits_for("a")).compile(interrupt_before=["pay"])
    with pytest.raises(SettingsError, match="breakpoints"):
        LangGraphEngine(Bridge(), InMemorySaver()).add("order", graph, start="placed")


async def test_an_outage_of_the_checkpointer_uses_up_no_attempts():
    class Flaky(InMemorySaver):
        failures = 0

        async def aput(self, *arguments):
            if self.failures:
                self.failures -= 1
                raise sqlite3.OperationalError("database is locked")
            return await super().aput(*arguments)

    def charge(state):
        saver.failures += not charged
        charged.append(True)

    saver, charged = Flaky(), []
    builder = sequence(charge=charge, ship=lambda state: {"got": ["shipped"]})
    engine, graph = attached(builder, saver, Bridge(retry={"attempts": 1}))
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(placed())
    assert (await graph.aget_state(THREAD)).values["got"] == ["shipped"]
    assert not harness.dead_letters()
