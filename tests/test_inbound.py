import asyncio
import contextvars
import threading
import time
from datetime import datetime
from uuid import UUID

import pytest

from flowbridge import Bridge, DoNotRetry, Event, SettingsError, wire
from flowbridge.testing.contract import Site, collect, numbered, numbers, until


def event(type="order.placed", **more):
    return Event(type=type, source="/test", **more)


def inbox(bridge):
    return bridge.health().incoming["flow-in"]


@pytest.fixture
async def harness(flowbridge_harness):
    return await flowbridge_harness()


async def test_handlers_match_by_type_glob_or_all_in_the_order_they_came(harness):
    calls = []
    for pattern in ("order.*", None, "order.placed", "payment.*", "order"):
        harness.bridge.subscribe(lambda _, pattern=pattern: calls.append(pattern), pattern)
    await harness.send(event())
    assert calls == ["order.*", None, "order.placed"]


async def test_a_channel_is_not_read_while_it_has_no_handler(harness):
    received = []
    await harness.send(event(data=1))
    subscription = harness.bridge.subscribe(received.append)
    await harness.idle()
    subscription.cancel()
    subscription.cancel()
    await harness.send(event(data=2))
    assert (numbers(received), harness.dead_letters()) == ([1], [])
    harness.bridge.subscribe(received.append)
    await harness.idle()
    assert numbers(received) == [1, 2]


async def test_a_bridge_without_handlers_leaves_the_events_to_its_group():
    site = Site("memory://")
    idle, working = site.bridge(), site.bridge()
    subscription = idle.subscribe(print)
    received = collect(working)
    async with idle, working:
        subscription.cancel()
        await idle.publish_many(numbered(10))
        await until(lambda: len(received) == 10)
    assert numbers(received) == list(range(10))


async def test_unmatched_events_are_dead_lettered_on_flow_in_and_counted_elsewhere(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(incoming={"news": {}}))
    for channel in ("flow-in", "news"):
        harness.bridge.subscribe(print, "wanted", channel=channel)
        await harness.send(event("stray"), channel=channel)
    assert [letter.reason for letter in harness.dead_letters()] == [
        "no handler on 'flow-in' matches the type 'stray'"
    ]
    assert harness.bridge.health().incoming["news"].unmatched == 1


async def test_a_plain_handler_runs_in_a_thread_and_cannot_stall_the_loop(harness):
    gate = threading.Event()
    waited = []
    harness.bridge.subscribe(lambda _: waited.append(gate.wait(10)), "blocking")

    @harness.bridge.on("opening")
    async def open_the_gate(_):
        gate.set()

    await harness.send(event("blocking"), event("opening"))
    assert waited == [True]


async def test_a_lambda_that_returns_a_coroutine_is_awaited(harness):
    harness.bridge.subscribe(lambda cause: harness.bridge.publish(event("reply")))
    await harness.send(event(id="cause"))
    assert [each.get_extension("causationid") for each in harness.published()] == ["cause"]


def test_what_cannot_be_a_handler_is_refused():
    def generator(_):
        yield

    with pytest.raises(TypeError, match="generator"):
        Bridge().subscribe(generator)
    with pytest.raises(TypeError, match="takes an event"):
        Bridge().subscribe("order.placed")
    with pytest.raises(TypeError, match="parentheses"):
        Bridge().on(print)
    with pytest.raises(SettingsError, match=r"\[incoming.flow-out\]"):
        Bridge().subscribe(print, channel="flow-out")


async def test_retries_end_in_a_dead_letter_that_says_why(harness):
    seen = []

    @harness.bridge.on()
    async def fail(each):
        seen.append(each.data.pop("total"))
        raise ValueError("no such order") from KeyError("o-1")

    sent = event(subject="o-1", data={"total": 3})
    await harness.send(sent)
    (letter,) = harness.dead_letters()
    assert seen == [3] * 5
    assert (letter.event, letter.message.key) == (sent, b"o-1")
    added = {name: value for name, value in letter.message.headers if name.startswith("dead")}
    assert UUID(added.pop("dead-letter-id"))
    assert datetime.fromisoformat(added.pop("dead-letter-time")) >= sent.time
    assert added == {
        "dead-letter-reason": "no such order",
        "dead-letter-exception-class-name": "ValueError",
        "dead-letter-cause": "'o-1'",
        "dead-letter-cause-class-name": "KeyError",
        "dead-letter-offset": "0",
        "dead-letter-attempts": "5",
        "dead-letter-topic": "flow-in",
        "dead-letter-channel": "flow-in",
        "dead-letter-group": "default",
    }


async def test_invalid_events_and_do_not_retry_skip_the_retries(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(max_event_bytes=2000))
    calls = []

    @harness.bridge.on()
    async def handle(each):
        calls.append(each.id)
        raise DoNotRetry(each.data)

    broken = event(id="broken", data=b"{", datacontenttype="application/json")
    await harness.send(
        wire.Message(body=b"\xff"), broken, event(id="refused", data="no"), event(data="x" * 2000)
    )
    assert calls == ["broken", "refused"]
    reasons = [letter.reason for letter in harness.dead_letters()]
    for reason, cause in zip(reasons, ["specversion", "JSON", "no", "max_event_bytes"], strict=True):
        assert cause in reason
    assert harness.dead_letters()[0].message.body == b"\xff"


async def test_a_retry_does_not_run_again_the_handlers_that_are_done(harness):
    calls = []

    def handler(name, *errors):
        errors = list(errors)

        async def handle(_):
            calls.append(name)
            if errors:
                raise errors.pop()

        harness.bridge.subscribe(handle)

    handler("flaky", OSError(), asyncio.CancelledError())
    handler("fine")
    handler("refusing", DoNotRetry("never"))
    await harness.send(event())
    assert calls == ["flaky", "fine", "refusing", "flaky", "flaky"]
    assert [letter.reason for letter in harness.dead_letters()] == ["never"]


async def test_a_handler_past_its_deadline_is_cancelled_and_retried(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(handler_timeout=0.02, retry={"attempts": 2}))
    calls = []

    @harness.bridge.on()
    async def hang(each):
        calls.append(each.data)
        if each.data == 0:
            await asyncio.Event().wait()

    await harness.send(*numbered(2, keys=1))
    assert calls == [0, 0, 1]
    assert "handler_timeout" in harness.dead_letters()[0].reason


async def test_nothing_of_its_key_runs_beside_a_thread_that_is_past_its_deadline(flowbridge_harness):
    harness = await flowbridge_harness(Bridge(handler_timeout=0.01))
    steps = []

    @harness.bridge.on()
    def slow(each):
        steps.append(("start", each.data))
        time.sleep(0.1)
        steps.append(("end", each.data))

    await harness.send(*numbered(2, keys=1))
    assert steps == [("start", 0), ("end", 0), ("start", 1), ("end", 1)]


async def test_context_variables_do_not_leak_from_one_event_to_the_next(harness):
    tenant = contextvars.ContextVar("tenant", default=None)
    seen = []

    @harness.bridge.on()
    async def handle(each):
        seen.append(tenant.get())
        tenant.set(each.data)

    await harness.send(*numbered(3, keys=1))
    assert seen == [None, None, None]


async def test_concurrency_is_reached_and_not_passed():
    bridge, gate = Site("memory://").bridge(concurrency=7), asyncio.Event()
    running, peaks = set(), []

    @bridge.on()
    async def wait(each):
        running.add(each.data)
        peaks.append(len(running))
        await gate.wait()
        running.remove(each.data)

    async with bridge:
        await bridge.publish_many(numbered(50))
        await until(lambda: len(running) >= 7)
        assert inbox(bridge).in_flight == 50
        assert inbox(bridge).oldest_unfinished > 0
        gate.set()
        await until(lambda: inbox(bridge).handled == 50)
        assert inbox(bridge).oldest_unfinished is None
    assert max(peaks) == 7


async def test_a_key_that_waits_to_retry_holds_no_worker():
    bridge = Site("memory://").bridge(concurrency=1, retry={"delay": 60, "max_delay": 60})
    handled = []

    @bridge.on()
    async def fail_key_zero(each):
        if each.subject == "key-0":
            raise OSError
        handled.append(each.data)

    async with bridge:
        await bridge.publish_many(numbered(6, keys=2))
        await until(lambda: len(handled) == 3)
        assert (handled, inbox(bridge).retried, inbox(bridge).in_flight) == ([1, 3, 5], 1, 3)


async def test_handlers_that_never_wait_still_let_the_loop_turn():
    bridge = Site("memory://").bridge()
    handled, seen_between = [], set()

    @bridge.on()
    async def compute(each):
        time.sleep(0.005)
        handled.append(each)

    async with bridge:
        await bridge.publish_many(numbered(60))
        while len(handled) < 60:
            seen_between.add(len(handled))
            await asyncio.sleep(0)
    assert len(seen_between) >= 10


async def test_an_event_stays_unacknowledged_until_its_dead_letter_is_confirmed():
    site = Site("memory://", {"max_backlog_bytes": 1})
    bridge = site.bridge(dead_letter="full", publish_timeout=0.05, outgoing={"full": {"address": "full"}})

    @bridge.on()
    async def refuse(_):
        raise DoNotRetry

    async with bridge:
        await bridge.publish(event(), channel="full")
        await bridge.publish(event(data=1))
        await until(lambda: inbox(bridge).error)
        assert "stays unacknowledged" in inbox(bridge).error
        assert not bridge.health().ok
    again = site.bridge()
    received = collect(again)
    async with again:
        await until(lambda: received)
    assert numbers(received) == [1]


async def test_events_from_an_own_source_get_the_same_treatment(harness):
    calls = []

    @harness.bridge.on()
    async def handle(each):
        calls.append(each.data)
        if each.data == 1:
            raise OSError("always")

    for each in numbered(2):
        await harness.bridge.deliver(each)
    assert calls == [0, 1, 1, 1, 1, 1]
    assert [letter.event.data for letter in harness.dead_letters()] == [1]


async def test_a_plain_handler_publishes_from_its_thread(harness):
    harness.bridge.subscribe(lambda _: asyncio.run(harness.bridge.publish(event("reply"))))
    await harness.send(event(id="cause"))
    assert [each.get_extension("causationid") for each in harness.published()] == ["cause"]


async def test_a_failure_is_dead_lettered_if_its_handler_is_cancelled_before_the_retry(harness):
    async def once(_):
        subscription.cancel()
        raise OSError("the real cause")

    collect(harness.bridge)
    subscription = harness.bridge.subscribe(once)
    await harness.send(event())
    assert [letter.reason for letter in harness.dead_letters()] == ["the real cause"]


async def test_a_handler_that_would_wait_for_itself_is_told_so(harness):
    harness.bridge.subscribe(lambda each: harness.bridge.deliver(each))
    await harness.send(event(subject="same"))
    assert "its own key" in harness.dead_letters()[0].reason


async def test_plain_handlers_that_block_run_side_by_side_up_to_the_concurrency():
    bridge, together, passed = Site("memory://").bridge(concurrency=24), threading.Barrier(24), []
    bridge.subscribe(lambda event: passed.append(together.wait(30)))
    async with bridge:
        await bridge.publish_many(numbered(240))
        await until(lambda: len(passed) == 240)


async def test_a_handler_for_a_type_that_has_come_before_gets_the_next(flowbridge_harness):
    harness, early, late = await flowbridge_harness(), [], []
    harness.bridge.subscribe(early.append, "order.placed")
    await harness.send(Event(type="order.placed", source="/test"))
    harness.bridge.subscribe(late.append, "order.placed")
    await harness.send(Event(type="order.placed", source="/test"))
    assert (len(early), late) == (2, early[1:])
