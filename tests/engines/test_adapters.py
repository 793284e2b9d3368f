"""What every adapter promises, on its real engine, through RabbitMQ."""

import json
import time
from collections import Counter
from uuid import uuid4

import pytest

from flowbridge import Bridge, Event
from flowbridge.engines import lifecycle
from tests.process import Process, wait_until

APPROVED, PAID = "test.signal.approved", "test.signal.paid"


class Shop:
    """Talks to an engine's process, and keeps all that it hears."""

    def __init__(self, engine, url, directory):
        self.engine = engine
        self.process = Process("tests.engines.worker", directory / "worker.log")
        self._directory = directory
        prefix = f"test-{uuid4().hex[:12]}"
        inbox, out, progress = ({"address": f"{prefix}-{name}"} for name in ("in", "out", "lifecycle"))
        self._settings = {
            "url": url,
            "service": "engine",
            "retry": {"attempts": 4, "delay": 0.1},
            "incoming": {"flow-in": inbox},
            "outgoing": {"flow-out": out, "flow-lifecycle-out": progress},
        }
        dead = f"{prefix}-in.engine.dlq"
        channels = {"out": out, "lifecycle": progress, "dead": {"address": dead, "options": {"queue": dead}}}
        self.bridge = Bridge(
            url, service="shop", lifecycle=False, outgoing={"flow-out": inbox}, incoming=channels
        )
        self.heard = {name: [] for name in channels}
        for name, events in self.heard.items():
            self.bridge.subscribe(self._keeper(events), channel=name)

    @staticmethod
    def _keeper(events):
        async def keep(event):
            events.append(event)

        return keep

    def restart(self, **settings):
        self.process.kill()
        self.process.start(self.engine, self._directory, json.dumps(self._settings | settings))

    def outcomes(self):
        asked = Event(type="test.count", source="/shop")
        self.bridge.blocking.publish(asked)
        [answer] = wait_until(
            lambda: [e for e in self.heard["out"] if e.get_extension("causationid") == asked.id]
        )
        return Counter(answer.data)


class Order:
    def __init__(self, shop):
        self.shop = shop
        self.subject = uuid4().hex
        self.instance = f"order:{self.subject}"

    def send(self, *events):
        self.shop.bridge.blocking.publish_many(events)

    def place(self, *waits, **data):
        data["waits"] = waits
        placed = Event(type="test.placed", source="/shop", subject=self.subject, correlationid="c", data=data)
        self.send(placed)
        self.wait_for("test.requested")
        return placed

    def signal(self, type, data=None, **attributes):
        return Event(type=type, source="/shop", data=data, flowinstanceid=self.instance, **attributes)

    def heard(self, channel):
        events = list(self.shop.heard[channel])
        return [e for e in events if self.subject == e.subject or self.instance in e.extensions.values()]

    def wait_for(self, type):
        wait_until(lambda: any(event.type == type for event in self.heard("out")))

    def got(self):
        """What the workflow received, once it is done."""
        self.wait_for("test.done")
        return [event.data for event in self.heard("out") if event.type == "test.got"]

    def progress(self, until):
        def reported():
            events = self.heard("lifecycle")
            return {e.type.removeprefix("io.serverlessworkflow.").removesuffix(".v1"): e for e in events}

        wait_until(lambda: until in reported())
        return reported()

    def dead_letters(self, count=1):
        wait_until(lambda: len({event.id for event in self.heard("dead")}) >= count)
        return list(dict.fromkeys(self.heard("dead")))


@pytest.fixture(scope="module", params=["dbos", "dbos_async", "temporal", "langgraph"])
def shop(request, url_of, tmp_path_factory):
    shop = Shop(request.param, url_of("amqp"), tmp_path_factory.mktemp(request.param))
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "temporal":
            patch.setenv("FLOWBRIDGE_TEST_TEMPORAL_URL", url_of("temporal"))
        try:
            shop.restart()
            with shop.bridge.blocking:
                yield shop
        finally:
            shop.process.kill()


@pytest.fixture
def order(shop):
    return Order(shop)


def test_an_event_starts_a_workflow_and_another_resumes_it(order):
    placed = order.place(APPROVED)
    order.send(approved := order.signal(APPROVED, {"by": "finance"}))
    assert order.got() == [{"by": "finance"}]
    emitted = order.heard("out")
    assert [event.type for event in emitted] == ["test.requested", "test.got", "test.done"]
    assert [event.get_extension("causationid") for event in emitted] == [placed.id, approved.id, approved.id]
    for event in emitted:
        assert (event.source, event.get_extension("flowinstanceid")) == ("/workflows/order", order.instance)
        assert event.get_extension("correlationid") == "c"
        assert event.get_extension("flowtaskid")


def test_progress_is_reported_in_the_specifications_shape_and_without_payloads(order):
    order.place(APPROVED, card="4111")
    order.send(order.signal(APPROVED))
    progress = order.progress("workflow.completed")
    assert [what for what in progress if what.startswith("workflow.")] == [
        "workflow.started",
        "workflow.correlation-started",
        "workflow.correlation-completed",
        "workflow.completed",
    ]
    started = lifecycle.WorkflowStarted.model_validate(progress["workflow.started"].data)
    assert (started.name, started.definition.name) == (order.instance, "order")
    assert set(progress["workflow.completed"].data) == {"name", "completedAt"}
    for what in ("task.started", "task.completed"):
        assert (progress[what].data["workflow"], progress[what].data["task"]) == (order.instance, "/check")
    assert not any("card" in event.body.decode() for event in order.heard("lifecycle"))


def test_a_duplicate_start_is_only_counted(shop, order):
    before = shop.outcomes()
    placed = order.place(APPROVED)
    order.send(placed)
    wait_until(lambda: (shop.outcomes() - before)["duplicate"] == 1)
    assert (shop.outcomes() - before)["started"] == 1
    order.send(order.signal(APPROVED, 1))
    order.progress("workflow.completed")
    order.send(placed)
    wait_until(lambda: (shop.outcomes() - before)["duplicate"] == 2)
    assert [event.type for event in order.heard("out")] == ["test.requested", "test.got", "test.done"]
    assert not order.heard("dead")


def test_a_duplicate_signal_does_not_satisfy_the_next_wait(shop, order):
    before = shop.outcomes()
    order.place(APPROVED, APPROVED)
    first = order.signal(APPROVED, 1)
    order.send(first, first, second := order.signal(APPROVED, 2))
    assert order.got() == [1, 2]
    order.progress("workflow.completed")
    order.send(first, second)
    wait_until(lambda: (shop.outcomes() - before)["duplicate"] == 3)
    assert not order.heard("dead")


def test_early_events_are_kept_for_their_wait_in_order(order):
    order.place(PAID, *[APPROVED] * 5)
    order.send(*(order.signal(APPROVED, n) for n in range(5)), order.signal(PAID, "paid"))
    assert order.got() == ["paid", 0, 1, 2, 3, 4]


def test_an_event_for_an_unknown_instance_is_retried_and_then_dead_lettered(shop, order):
    before = shop.outcomes()
    order.send(stray := order.signal(APPROVED))
    assert order.dead_letters() == [stray]
    assert (shop.outcomes() - before)["unknown"] == 4
    assert not order.heard("out")


def test_a_new_event_for_a_finished_instance_is_dead_lettered(order):
    placed = order.place()
    order.progress("workflow.completed")
    order.send(late := order.signal(APPROVED), again := placed.replace(id="another"))
    assert set(order.dead_letters(2)) == {late, again}
    assert len(order.heard("out")) == 2


def test_two_signals_at_once_are_each_read_once(order):
    order.place(APPROVED, APPROVED)
    order.send(*(order.signal(APPROVED, lane, partitionkey=lane) for lane in "ab"))
    assert sorted(order.got()) == ["a", "b"]


def test_of_two_signals_for_one_wait_the_other_is_dead_lettered(shop):
    orders = [Order(shop) for _ in range(5)]
    for order in orders:
        order.place(APPROVED)
        order.send(*(order.signal(APPROVED, lane, partitionkey=lane) for lane in "ab"))
    for order in orders:
        assert sorted(order.got() + [event.data for event in order.dead_letters()]) == ["a", "b"]


def test_a_kept_event_that_is_never_read_is_dead_lettered_also_when_it_is_sent_again(order):
    order.place(APPROVED)
    order.send(unwanted := order.signal(PAID), order.signal(APPROVED))
    assert order.dead_letters() == [unwanted]
    # Until the workflow has quite ended, the engine may take it for a duplicate.
    wait_until(lambda: len(order.heard("dead")) > 1 or order.send(unwanted) or time.sleep(0.3))


def test_a_faulted_workflow_is_reported_and_not_started_again(shop, order):
    before = shop.outcomes()
    placed = order.place(fault=True)
    progress = order.progress("workflow.faulted")
    error = lifecycle.WorkflowFaulted.model_validate(progress["workflow.faulted"].data).error
    assert (error.status, error.detail) == (500, None)
    assert progress["task.faulted"].data["task"] == "/check"
    order.send(placed, late := order.signal(APPROVED))
    assert order.dead_letters() == [late]
    assert (shop.outcomes() - before)["started"] == 1
    assert [event.type for event in order.heard("out")] == ["test.requested"]


def test_a_workflow_survives_a_kill_between_an_emit_and_its_checkpoint(shop, order):
    order.place(APPROVED, PAID)
    order.send(order.signal(APPROVED, "crash"))
    wait_until(lambda: shop.process.has_ended)
    order.send(order.signal(PAID, "paid"))
    shop.restart()
    assert order.got() == ["crash", "crash", "paid"]
    first, again, paid = (event.id for event in order.heard("out") if event.type == "test.got")
    assert first == again != paid


def test_waiting_workflows_survive_kills_and_a_switch_of_lifecycle(shop):
    began_on, began_off = Order(shop), Order(shop)
    began_on.place(APPROVED, PAID)
    began_on.send(began_on.signal(PAID, "kept"))
    began_on.progress("workflow.correlation-started")

    shop.restart(lifecycle=False)
    began_off.place(APPROVED, PAID)
    began_off.send(began_off.signal(APPROVED, 1))
    began_off.wait_for("test.got")
    began_on.send(began_on.signal(APPROVED, 1))
    assert began_on.got() == [1, "kept"]
    assert not began_off.heard("lifecycle")

    shop.restart(lifecycle=True)
    began_off.send(began_off.signal(PAID, 2))
    began_off.wait_for("test.done")
    assert [e.data for e in {e.id: e for e in began_off.heard("out")}.values()] == [None, 1, 2, None]
