import asyncio

import pytest
from dbos import DBOS, SetWorkflowID

from flowbridge import Bridge, Event, FlowbridgeError
from flowbridge.engines.dbos import DBOSEngine, emit, emit_async, receive, receive_async
from flowbridge.testing import Harness
from flowbridge.testing.contract import until
from tests.engines.worker import dbos_config


@pytest.fixture
async def engine(tmp_path):
    DBOS(config=dbos_config(tmp_path))
    DBOS.launch()
    yield DBOSEngine(Bridge())
    await asyncio.to_thread(DBOS.destroy, destroy_registry=True)


def event(type, **attributes):
    return Event(type=type, source="/s", flowinstanceid="order-1", **attributes)


async def result():
    return await (await DBOS.retrieve_workflow_async("order-1")).get_result(polling_interval_sec=0.02)


async def test_a_workflow_that_dbos_started_gets_its_events(engine):
    @engine.workflow(signals="approved")
    def order(total, *, currency):
        emit("requested", [total, currency])
        return receive("approved").data

    async with Harness(engine.bridge, timeout=30) as harness:
        with SetWorkflowID("order-1"):
            await asyncio.to_thread(DBOS.start_workflow, order, 12, currency="EUR")
        assert (await harness.wait_for("requested")).data == [12, "EUR"]
        await harness.send(event("approved", data="yes"))
        assert await result() == "yes"


async def test_a_wait_times_out_though_other_events_keep_coming(engine):
    @engine.workflow(start="placed", signals="noise")
    async def order(placed):
        await receive_async("approved", timeout=0.3)

    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        for _ in range(200):
            if faulted := harness.published("*.workflow.faulted.v1"):
                break
            await harness.send(event("noise"))
            await asyncio.sleep(0.1)
        assert faulted[0].data["error"]["status"] == 408
        with pytest.raises(TimeoutError, match="approved"):
            await result()


async def test_an_event_that_arrives_after_the_last_look_is_dead_lettered(engine, monkeypatch):
    has_looked, may_end, recv = asyncio.Event(), asyncio.Event(), DBOS.recv_async

    async def linger(topic, timeout):
        await recv(topic, timeout)
        has_looked.set()
        await may_end.wait()

    monkeypatch.setattr(DBOS, "recv_async", linger)

    @engine.workflow(start="placed", signals="approved")
    async def order(placed):
        pass

    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        await has_looked.wait()
        await harness.send(event("approved"))
        may_end.set()
        await result()
    assert "has finished" in harness.dead_letters()[0].reason


@pytest.mark.parametrize("in_a_step", [False, True])
async def test_a_cancelled_workflow_is_reported_and_takes_no_more_events(engine, in_a_step):
    has_paused, may_go_on = asyncio.Event(), asyncio.Event()

    async def pause():
        has_paused.set()
        await may_go_on.wait()

    @engine.workflow(start="placed", signals="approved")
    async def order(placed):
        await (DBOS.run_step_async(None, pause) if in_a_step else pause())
        await emit_async("never")

    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        await has_paused.wait()
        await DBOS.cancel_workflow_async("order-1")
        may_go_on.set()
        await harness.wait_for("*.workflow.cancelled.v1")
        await harness.send(event("approved"))
    assert (len(harness.dead_letters()), harness.published("never")) == (1, [])


async def test_a_step_reports_its_retries(engine):
    failures = [ConnectionError()]

    @engine.step(retries_allowed=True, interval_seconds=0.01)
    def charge():
        if failures:
            raise failures.pop()

    @engine.workflow(start="placed")
    def order(placed):
        charge()

    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        await result()
    assert [e.type.split(".")[3] for e in harness.published("*.task.*")] == [
        "started",
        "faulted",
        "retried",
        "completed",
    ]


async def test_misuse_is_named(engine):
    @engine.workflow(start="placed", signals="a")
    async def order(placed):
        with pytest.raises(FlowbridgeError, match="`_async` forms"):
            emit("a")
        with pytest.raises(FlowbridgeError, match="outside its steps"):
            await DBOS.run_step_async(None, emit_async, "a")
        waits = receive_async("a", timeout=0.01), receive_async("b")
        return [type(error).__name__ for error in await asyncio.gather(*waits, return_exceptions=True)]

    with pytest.raises(FlowbridgeError, match="belong in"):
        emit("a")
    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        await until(lambda: harness.published("*.workflow.completed.v1"))
        assert await result() == ["TimeoutError", "FlowbridgeError"]


async def test_an_instance_of_another_version_is_warned_of(engine, monkeypatch, caplog):
    @engine.workflow(start="placed", signals="approved")
    async def order(placed):
        return (await receive_async("approved")).data

    async with Harness(engine.bridge, timeout=30) as harness:
        await harness.send(event("placed"))
        monkeypatch.setattr("dbos._utils.GlobalParams.app_version", "edited")
        await harness.send(event("approved", data="yes"))
        assert await result() == "yes"
    assert "only once a process runs with its `application_version`" in caplog.text
