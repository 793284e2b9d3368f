import asyncio
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RetryConfig
from temporalio.worker import Replayer, Worker

from flowbridge import Bridge, Event, RetryLater
from flowbridge.engines.temporal import TemporalEngine
from flowbridge.testing import Harness
from tests.engines.temporal_workflows import Careless, Impatient, Order, Relay, check
from tests.sandbox import Sandbox


class Site:
    def __init__(self, client):
        self.client = client
        self.id = uuid4().hex
        self.engine = TemporalEngine(Bridge(), client, self.id)

    def event(self, type, data=None, **attributes):
        return Event(type=type, source="/s", data=data, flowinstanceid=self.id, **attributes)

    def start(self, run, *args):
        return self.client.start_workflow(run, args=args, id=self.id, task_queue=self.id)

    @asynccontextmanager
    async def running(self):
        """With no cache, every workflow task is a replay."""
        options = {"activities": [check], "plugins": [self.engine.plugin], "max_cached_workflows": 0}
        worker = Worker(
            self.client, task_queue=self.id, workflows=[Careless, Impatient, Order, Relay], **options
        )
        async with Harness(self.engine.bridge, timeout=30) as harness, worker:
            yield harness


@pytest.fixture
async def site(url_of):
    return Site(await Client.connect(url_of("temporal")))


async def test_unread_and_read_events_follow_a_workflow_that_continues_as_new(site):
    site.engine.add(Relay.run, start="test.placed", signals="test.signal", memo={"owner": "shop"})
    signals = [site.event("test.signal", data) for data in (1, 2, 3, "last")]
    async with site.running() as harness:
        await harness.send(site.event("test.placed", correlationid="c"), *signals[:3])
        await harness.wait_for("test.got")
        await harness.send(signals[0], signals[3])
        handle = site.client.get_workflow_handle(site.id)
        await handle.result()
    got = harness.published("test.got")
    assert [(event.data, event.get_extension("correlationid")) for event in got] == [
        (e.data, "c") for e in signals
    ]
    assert len({event.id for event in got}) == 4
    assert (
        len(harness.published("*.workflow.started.v1"))
        == len(harness.published("*.workflow.completed.v1"))
        == 1
    )
    assert await (await handle.describe()).memo_value("owner") == "shop"


@pytest.mark.parametrize(("timeout", "result"), [(0.1, "late"), (600, "in time")])
async def test_a_workflow_that_temporal_started_gets_its_event_or_times_out(site, timeout, result):
    site.engine.add(Impatient.run, signals="test.signal")
    async with site.running() as harness:
        handle = await site.start(Impatient.run, timeout)
        if result == "in time":
            await harness.send(site.event("test.signal", "in time"))
        assert await handle.result() == result


async def test_a_cancelled_workflow_is_reported_and_its_history_replays_with_lifecycle_off(site):
    site.engine.add("order", start="test.placed", signals="test.signal")
    async with site.running() as harness:
        await harness.send(
            site.event("test.placed", {"waits": ["never"]}), unread := site.event("test.signal")
        )
        await harness.wait_for("*.correlation-started.v1")
        handle = site.client.get_workflow_handle(site.id)
        await handle.cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert harness.published()[-1].type.endswith("workflow.cancelled.v1")
    assert [letter.event for letter in harness.dead_letters()] == [unread]
    plugin = TemporalEngine(Bridge(lifecycle=False), site.client, site.id).plugin
    await Replayer(workflows=[Order], plugins=[plugin]).replay_workflow(await handle.fetch_history())


@pytest.mark.parametrize(
    ("channel", "size", "cause"), [("nowhere", 1, "'nowhere'"), ("flow-out", 3_000_000, "Temporal carries")]
)
async def test_an_emit_that_can_never_succeed_fails_the_workflow(site, channel, size, cause):
    async with site.running() as harness:
        with pytest.raises(WorkflowFailureError) as raised:
            await (await site.start(Careless.run, channel, size)).result()
    assert cause in str(raised.value.cause.cause or raised.value.cause)
    assert harness.published("*.workflow.faulted.v1")


async def test_unread_events_that_cannot_follow_a_new_run_are_dead_lettered(site):
    site.engine.add(Relay.run, start="test.placed", signals="test.*")
    large = [site.event("test.scan", letter * 800_000) for letter in "abc"]
    async with site.running() as harness:
        await harness.send(site.event("test.placed"), *large)
        await harness.send(site.event("test.signal", 1), site.event("test.signal", "last"))
        await asyncio.wait_for(site.client.get_workflow_handle(site.id).result(), 60)
    assert {letter.event.id for letter in harness.dead_letters()} == {event.id for event in large}


async def test_an_event_waits_while_temporal_is_away(sandboxes, tmp_path):
    sandboxes("temporal")  # which installs it, or skips
    server = Sandbox("temporal", tmp_path)
    server.up()
    try:
        site = Site(await Client.connect(server.url, retry_config=RetryConfig(max_retries=1)))
    finally:
        server.down()
    with pytest.raises(RetryLater, match="Temporal is away"):
        await site.engine.signal(site.id, site.event("test.signal"))
