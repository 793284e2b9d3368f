"""The logic that all engines share."""

import asyncio
import json

import pytest

from flowbridge import Bridge, BrokerError, Event, MessageRefused, PublishError, SettingsError, wire
from flowbridge.engines import Emitter, Engine, Mailbox, Outcome, lifecycle
from flowbridge.testing import Harness


class Recorder(Engine):
    def __init__(self, bridge=None):
        super().__init__(bridge or Bridge())
        self.calls = []

    async def start(self, workflow, instance, event):
        self.calls.append(("start", instance))
        return Outcome.STARTED

    async def signal(self, instance, event):
        self.calls.append(("signal", instance))
        return Outcome.DELIVERED

    async def take(self, *events):
        async with Harness(self.bridge) as harness:
            await harness.send(*events)
        return self.calls or [letter.reason for letter in harness.dead_letters()]


def event(type="placed", **attributes):
    return Event(type=type, source="/s", **{"id": "1"} | attributes)


DERIVED = "order:9755f341-68fa-55f5-946e-167002c16c15"


@pytest.mark.parametrize(
    ("key", "given", "call"),
    [
        (None, event(), ("start", DERIVED)),
        (None, event(flowinstanceid="chosen"), ("start", "chosen")),
        (None, event(flowinstanceid="sender", flowtaskid="emit"), ("start", DERIVED)),
        (None, event("approved", flowinstanceid="x", subject="7"), ("signal", "x")),
        ("subject", event(subject="7", flowinstanceid="x"), ("start", "order:7")),
        ("subject", event("approved", subject="7", flowinstanceid="x"), ("signal", "order:7")),
        ("subject", event("approved", flowinstanceid="x"), ("signal", "x")),
        (lambda e: e.data["order"], event(data={"order": 0}), ("start", "order:0")),
        (lambda e: e.data["order"], event("approved", data={}, flowinstanceid="x"), ("signal", "x")),
    ],
)
async def test_how_the_instance_is_found(key, given, call):
    engine = Recorder()
    engine.attach("order", start="placed", signals=["approved", "*"], key=key)
    assert await engine.take(given) == [call]


@pytest.mark.parametrize(
    ("key", "given", "reason"),
    [
        (None, event("approved"), "no 'flowinstanceid' to name its 'order' instance"),
        ("subject", event(), "no business key"),
        ("subject", event("approved"), "no 'flowinstanceid' and no business key"),
        ("subject", event(subject="x" * 250), "at most 255 printable characters"),
        (lambda e: e.data, event(data="a\x00"), "printable"),
        (lambda e: e.data, event(data={"a": 1}), "not a dict"),
        (None, event(data=b"{", datacontenttype="application/json"), "not the JSON"),
    ],
)
async def test_an_event_that_no_instance_can_take_is_dead_lettered_with_the_cause(key, given, reason):
    engine = Recorder()
    engine.attach("order", start="placed", signals="approved", key=key)
    [found] = await engine.take(given)
    assert reason in found


async def test_one_event_starts_each_of_its_workflows_under_an_id_of_its_own():
    engine = Recorder()
    engine.attach("order", start="placed")
    engine.attach("audit", start="pla*")
    with pytest.raises(SettingsError, match="attached already"):
        engine.attach("audit")
    assert "cannot share the id" in (await engine.take(event(flowinstanceid="x")))[0]
    assert await engine.take(event()) == [("start", DERIVED), ("start", DERIVED.replace("order", "audit"))]


class Flaky:
    def __init__(self, *errors):
        self.errors, self.events = list(errors), []

    async def publish(self, event):
        if self.errors:
            raise self.errors.pop()
        self.events.append(event)

    async def close(self):
        pass


async def test_an_emit_waits_for_the_start_and_through_an_outage_but_not_for_a_refusal():
    engine, broker = Recorder(), Flaky(BrokerError("away"), BrokerError("away"))
    engine.bridge.replace_publisher(broker)
    publishing = asyncio.create_task(engine.publish(sent := event()))
    await asyncio.sleep(0)
    async with engine.bridge:
        await publishing
        assert broker.events == [sent]
        broker.errors = [MessageRefused("too large")] * 2
        with pytest.raises(PublishError, match="too large"):
            await engine.publish(event())
        await engine.report([event("io.serverlessworkflow.x")])
    assert not broker.errors


KINDS = lifecycle.WorkflowData.__subclasses__() + lifecycle.TaskData.__subclasses__()


def test_every_lifecycle_type_of_the_specification_can_be_made():
    shared = ["started", "suspended", "resumed", "cancelled", "faulted", "completed", "status-changed"]
    expected = {f"workflow.{what}" for what in [*shared, "correlation-started", "correlation-completed"]}
    expected |= {f"task.{what}" for what in [*shared, "created", "retried"]}
    emitter, made = Recorder().emitter("order", "order:7"), set()
    for kind in KINDS:
        facts = {"error": TimeoutError(), "status": "waiting"}
        facts = {name: value for name, value in facts.items() if name in kind.model_fields}
        sent = wire.from_json(wire.to_json(emitter.lifecycle(1, kind, "a/b~", **facts)))
        assert kind.model_validate(sent.data)
        assert sent.data.get("task", "/a~1b~0") == "/a~1b~0"
        assert not any("_" in name for name in sent.data)
        made.add(sent.type.removeprefix("io.serverlessworkflow.").removesuffix(".v1"))
    assert made == expected


def test_ids_repeat_on_replay_and_differ_otherwise():
    def id_of(instance, position, type):
        return Emitter(Bridge().settings, "order", instance).event(position, None, type).id

    assert id_of("a", 1, "t") == "d69d0504-aa62-50f6-b3e4-217015671e0f"
    assert len({id_of("a", 1, "t"), id_of("b", 1, "t"), id_of("a", 2, "t"), id_of("a", 1, "u")}) == 4


@pytest.mark.parametrize(
    ("output", "sent"),
    [({"a": 1}, {"a": 1}), (7, {"value": 7}), (object(), None), ("x" * 300_000, None)],
    ids=range(4),
)
def test_payloads_are_published_when_asked_for_and_never_fail_a_workflow(output, sent):
    emitter = Recorder(Bridge(lifecycle_payloads=True)).emitter("order", "order:7")
    assert emitter.lifecycle(1, lifecycle.WorkflowCompleted, output=output).data.get("output") == sent
    assert emitter.lifecycle(1, lifecycle.WorkflowFaulted, error=KeyError(1)).data["error"]["detail"] == "1"


async def test_the_emitted_prefix_is_routed_as_lifecycle():
    engine = Recorder(Bridge(lifecycle_emit_prefix="com.acme.flow."))
    async with Harness(engine.bridge) as harness:
        await engine.report([engine.emitter("order", "7").lifecycle(1, lifecycle.WorkflowStarted)])
    [started] = harness.published(channel="flow-lifecycle-out")
    assert started.type == "com.acme.flow.workflow.started.v1"


def test_a_stored_mailbox_opens_whole():
    unread = '{"specversion": "1.0", "id": "2", "source": "/s", "type": "b"}'
    mailbox = Mailbox.load({"unread": [unread], "read": [DERIVED.removeprefix("order:")]})
    mailbox = Mailbox.load(json.loads(json.dumps(mailbox.dump())))
    mailbox.add(event())
    assert [mailbox.take(("a",)), mailbox.take(()), mailbox.take(())] == [None, wire.from_json(unread), None]
