import asyncio

import pytest
from cloudevents.core.v1.event import CloudEvent

from flowbridge import (
    Bridge,
    Event,
    EventConsumer,
    EventPublisher,
    InvalidEvent,
    NotRunning,
    PublishError,
    SettingsError,
    workflow_context,
)
from flowbridge.connectors.memory import MemoryConnector, MemorySender
from flowbridge.connectors.waves import InWaves
from flowbridge.errors import BrokerError, BrokerFull, MessageRefused
from flowbridge.testing.contract import numbered, until

STARTED = "io.serverlessworkflow.workflow.started.v1"


def event(type="order.placed", **more):
    return Event(type=type, source="/test", **more)


class Recorder:
    def __init__(self, fail_on=None):
        self.types, self.closed, self.fail_on = [], 0, fail_on

    async def publish(self, event):
        if event.type == self.fail_on:
            raise ConnectionError("the audit log is down")
        self.types.append(event.type)

    async def close(self):
        self.closed += 1


def test_the_bridge_satisfies_both_protocols():
    assert isinstance(Bridge(), EventPublisher)
    assert isinstance(Bridge(), EventConsumer)


@pytest.mark.parametrize(
    ("type", "channel"),
    [
        ("com.acme.order.placed", "flow-out"),
        ("io.serverlessworkflowish.placed", "flow-out"),
        (STARTED, "flow-lifecycle-out"),
        ("org.open-workflow-specification.task.started.v1", "flow-lifecycle-out"),
        ("org.openworkflow.task.started.v1", "flow-lifecycle-out"),
    ],
)
async def test_the_router_goes_by_type(flowbridge_harness, type, channel):
    harness = await flowbridge_harness()
    await harness.bridge.publish(CloudEvent({"type": type, "source": "/sdk"}, {"a": 1}))
    assert [(each.type, each.data) for each in harness.published(channel=channel)] == [(type, {"a": 1})]
    assert len(harness.published()) == 1


async def test_prefixes_are_a_setting_and_a_channel_bypasses_the_router(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(lifecycle_prefixes=["engine."]))
    await harness.bridge.publish_many([event("engine.a"), event(STARTED)])
    await harness.bridge.publish(event("engine.b"), channel="flow-out")
    assert [each.type for each in harness.published(channel="flow-out")] == [STARTED, "engine.b"]
    assert [each.type for each in harness.published(channel="flow-lifecycle-out")] == ["engine.a"]


async def test_lifecycle_can_be_switched_off(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(lifecycle=False))
    await harness.bridge.publish(event(STARTED))
    await harness.bridge.publish_many([event(STARTED), event()])
    assert [each.type for each in harness.published()] == ["order.placed"]


async def test_a_workflow_marks_its_events_and_what_they_have_is_kept(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(instance_attribute="run", task_attribute="step"))
    plain = event()
    with workflow_context("i-1", "pack"):
        await harness.bridge.publish_many([plain, event(step="own"), event(run="other")])
    await harness.bridge.publish(plain)
    assert [each.extensions for each in harness.published()] == [
        {"run": "i-1", "step": "pack"},
        {"run": "i-1", "step": "own"},
        {"run": "other"},
        {},
    ]


async def test_an_event_published_in_a_handler_inherits_from_its_cause(flowbridge_harness):
    harness = await flowbridge_harness()
    inherited = {"flowinstanceid": "i-1", "flowtaskid": "t-1", "correlationid": "c-1"}

    @harness.bridge.on()
    async def react(cause):
        await harness.bridge.publish_many([event("reply"), cause])

    await harness.send(event(id="cause", tenant="not inherited", **inherited))
    reply, passed_on = harness.published()
    assert reply.extensions == inherited | {"causationid": "cause"}
    assert "causationid" not in passed_on.extensions


async def test_decorators_run_in_order_before_routing(flowbridge_harness):
    harness = await flowbridge_harness()
    harness.bridge.add_decorator(lambda each: each.replace(tenant="acme"))
    harness.bridge.add_decorator(lambda each: each.replace(type=STARTED, seen=each.get_extension("tenant")))
    await harness.bridge.publish(event())
    assert harness.published(channel="flow-lifecycle-out")[0].extensions == {"tenant": "acme", "seen": "acme"}
    harness.bridge.add_decorator(lambda each: None)
    with pytest.raises(TypeError, match="must return an event"):
        await harness.bridge.publish(event())


async def test_own_publishers_are_added_or_replace_the_broker(flowbridge_harness):
    bridge, audit, lifecycle = Bridge(), Recorder(fail_on="bad"), Recorder()
    bridge.add_publisher(audit)
    bridge.replace_publisher(lifecycle, channel="flow-lifecycle-out")
    harness = await flowbridge_harness(bridge)
    await bridge.publish_many([event("a"), event(STARTED)])
    with pytest.raises(PublishError, match="audit log is down"):
        await bridge.publish(event("bad"))
    await bridge.close()
    assert [each.type for each in harness.published()] == ["a", "bad"]
    assert (sorted(audit.types), lifecycle.types) == (["a", STARTED], [STARTED])
    assert (audit.closed, lifecycle.closed) == (1, 1)


async def test_publish_many_says_which_events_failed_and_sends_the_rest(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(max_event_bytes=1000))
    events = numbered(2500)
    events[3], events[1200], events[2499] = (
        event(data=float("inf")),
        {"type": "a dict"},
        event(data="x" * 1000),
    )
    with pytest.raises(PublishError, match="3 of the events") as raised:
        await harness.bridge.publish_many(iter(events))
    failures = raised.value.failures
    assert [(each.position, each.event) for each in failures] == [(at, events[at]) for at in (3, 1200, 2499)]
    assert all(isinstance(each.error, InvalidEvent) for each in failures)
    assert "max_event_bytes" in str(failures[2].error)
    assert [each.data for each in harness.published()] == [n for n in range(2499) if n not in (3, 1200)]


async def test_publish_many_takes_only_as_many_events_as_it_can_send():
    ahead = []
    async with Bridge() as bridge:

        def events():
            for n in range(20_000):
                if n % 500 == 0:
                    ahead.append(n - bridge.health().outgoing["flow-out"].published)
                yield event()

        await bridge.publish_many(events())
        assert bridge.health().outgoing["flow-out"].published == 20_000
    assert max(ahead) <= 4000


async def test_a_full_memory_broker_refuses_and_keeps_what_it_has():
    bridge = Bridge(address="a", options={"max_backlog_bytes": 1000}, publish_timeout=0.2)
    async with bridge:
        with pytest.raises(PublishError, match="max_backlog_bytes") as raised:
            await bridge.publish_many(numbered(10_000))
        confirmed = bridge.health().outgoing["flow-out"].published
        assert [each.position for each in raised.value.failures] == list(range(confirmed, 10_000))
        received = asyncio.Queue()
        bridge.subscribe(received.put)
        assert [(await received.get()).data for _ in range(confirmed)] == list(range(confirmed))


async def test_publishing_needs_a_running_bridge_and_a_known_channel():
    bridge = Bridge()
    with pytest.raises(NotRunning, match="async with bridge"):
        await bridge.publish(event())
    async with bridge:
        with pytest.raises(SettingsError, match="Did you mean 'flow-out'"):
            await bridge.publish(event(), channel="flow-otu")
        with pytest.raises(InvalidEvent, match="a dict is not an event"):
            await bridge.publish({"type": "a"})
    with pytest.raises(NotRunning):
        await bridge.publish_many([event()])


async def test_own_publishers_are_called_in_order_and_flushed_before_they_close():
    class Slow(Recorder):
        async def publish(self, event):
            await asyncio.sleep(0.02 if event.type == "first" else 0)
            self.types.append((event.type, self.closed))

    bridge, slow = Bridge(), Slow()
    bridge.add_publisher(slow)
    async with bridge:
        events = [event("first", subject="a"), event("second", subject="a"), event("other", subject="b")]
        publishes = asyncio.gather(*map(bridge.publish, events))
        await asyncio.sleep(0)
    await publishes
    assert slow.types == [("other", 0), ("first", 0), ("second", 0)]


async def test_an_own_publisher_that_hangs_fails_at_the_deadline():
    class Hung(Recorder):
        async def publish(self, event):
            self.types.append(event.type)
            await asyncio.Event().wait()

    bridge, hung = Bridge(publish_timeout=0.05), Hung()
    bridge.replace_publisher(hung)
    bridge.add_publisher(healthy := Recorder())
    async with bridge:
        with pytest.raises(PublishError, match="publish_timeout") as raised:
            await bridge.publish_many(numbered(5000, keys=1))
    assert (len(raised.value.failures), len(hung.types)) == (5000, 1)
    assert len(healthy.types) >= 1000


async def test_when_the_iterable_raises_what_came_before_is_published(flowbridge_harness):
    def events():
        yield from numbered(2500)
        raise KeyError("no next row")

    harness = await flowbridge_harness()
    with pytest.raises(PublishError, match=r"position 2500.*no next row"):
        await harness.bridge.publish_many(events())
    assert len(harness.published()) == 2500


async def test_a_sender_that_hangs_is_replaced_within_the_deadline(monkeypatch):
    send, senders = MemorySender.send, []

    async def hang_at_first(self, messages):
        senders.append(self)
        await (asyncio.Event().wait() if len(senders) == 1 else asyncio.sleep(0))
        return await send(self, messages)

    monkeypatch.setattr(MemorySender, "send", hang_at_first)
    monkeypatch.setattr("flowbridge.outbound.outlet._MIN_STALL", 0)
    async with Bridge(publish_timeout=2) as bridge:
        await bridge.publish(event())
        assert bridge.health().outgoing["flow-out"].published == 1
    assert len(set(senders)) == 2


def in_waves(monkeypatch, fault=lambda message: None):
    """Makes the memory broker one that is sent to in waves. Gives the data of each wave that it took."""
    waves = []

    class Slow:
        async def send(self, messages):
            await asyncio.sleep(0.002)
            errors = {index: error for index, message in enumerate(messages) if (error := fault(message))}
            waves.append([int(each.body) for index, each in enumerate(messages) if index not in errors])
            return errors

        async def close(self):
            pass

    async def sender(*_, **__):
        return InWaves(Slow(), turn=0.01)

    monkeypatch.setattr(MemoryConnector, "sender", sender)
    return waves


async def test_a_burst_on_one_key_holds_up_no_other_and_outlasts_the_deadline(monkeypatch, caplog):
    waves = in_waves(monkeypatch)
    async with Bridge(publish_timeout=1) as bridge:
        burst = asyncio.create_task(bridge.publish_many(numbered(600, keys=1)))
        await until(lambda: waves)
        await bridge.publish(event(subject="other", data=-1))
        assert not burst.done()
        await burst
        assert bridge.health().outgoing["flow-out"].published == 601
    assert [[number for number in wave if number >= 0] for wave in waves] == [[each] for each in range(600)]
    assert not caplog.records


async def test_what_is_confirmed_of_a_burst_makes_room_for_other_keys(monkeypatch):
    waves = in_waves(monkeypatch)
    monkeypatch.setattr("flowbridge.outbound.outlet.MAX_BYTES", 20_000)
    async with Bridge() as bridge:
        burst = asyncio.create_task(bridge.publish_many(numbered(300, keys=1)))
        await until(lambda: waves)
        await bridge.publish(event(subject="other", data=-1))
        assert not burst.done()
        await burst


@pytest.mark.parametrize(
    ("error", "failed"), [(BrokerError("away"), []), (BrokerFull(), [2, 4]), (MessageRefused(), [2])]
)
async def test_in_waves_only_a_final_refusal_is_overtaken(monkeypatch, error, failed):
    faults, failures = {b"2": error}, []
    waves = in_waves(monkeypatch, lambda message: faults.pop(message.body, None))
    monkeypatch.setattr("flowbridge.connectors.waves.monotonic", lambda: 0)
    async with Bridge() as bridge:
        try:
            await bridge.publish_many(numbered(6, keys=2))
        except PublishError as raised:
            failures = [each.position for each in raised.failures]
    taken = sorted((number for wave in waves for number in wave), key=lambda number: number % 2)
    assert (failures, taken) == (failed, [each for each in (0, 2, 4, 1, 3, 5) if each not in failed])
