"""Messages that are not CloudEvents, in and out, and forwarding."""

import asyncio

import pytest

from flowbridge import Bridge, Event, PublishError, RetryLater, SettingsError, wire
from flowbridge.testing import Harness
from flowbridge.testing.contract import Site, assert_in_order_by_key, collect, numbered, numbers, until
from flowbridge.wire import Message

PLAIN = {"type": "legacy.order", "source": "/erp"}


async def test_a_plain_message_is_wrapped_with_an_id_that_survives_redelivery(site):
    async with site.bridge(mode="plain") as sender:
        await sender.publish_many(Event(type="t", source="/s", data={"a": 1}) for _ in range(2))
    first, deliveries = site.bridge(plain=PLAIN, retry={"delay": 60}), []

    @first.on()
    async def fail(event):
        deliveries.append(event)
        raise ConnectionError

    async with first:
        await until(lambda: len(deliveries) == 2)
    second = site.bridge(plain=PLAIN)
    received = collect(second)
    async with second:
        await until(lambda: len(received) == 2)
    assert set(received) == set(deliveries)
    assert len({event.id for event in received}) == 2
    assert {(e.type, e.source, e.datacontenttype, e.body, e.time) for e in received} == {
        ("legacy.order", "/erp", "application/json", b'{"a":1}', None)
    }


@pytest.mark.parametrize(
    ("message", "data"),
    [
        (Message(body=b'{"a": "specversion"}'), {"a": "specversion"}),
        (Message(body=b"{broken"), b"{broken"),
        (Message([("Content-Type", b"text/csv")], b"a,b"), "a,b"),
        (Message(key=b"\xff"), None),
    ],
)
async def test_any_plain_message_is_taken(message, data):
    bridge = Bridge(plain=PLAIN)
    received = collect(bridge)
    async with Harness(bridge) as harness:
        await harness.send(message)
    assert [(event.type, event.data) for event in received] == [("legacy.order", data)]


async def test_on_a_plain_channel_events_stay_events_and_broken_ones_stay_broken():
    bridge, [event] = Bridge(plain=PLAIN), numbered(1)
    received = collect(bridge)
    async with Harness(bridge) as harness:
        await harness.send(event, Message([("ce_id", "1")]), Message(body=b'{"specversion": "1.0"}'))
    assert (received, len(harness.dead_letters())) == ([event], 2)


async def test_your_own_formatter_and_wrapper(site):
    bridge = site.bridge()
    bridge.set_formatter(lambda e: Message([("kind", e.type)], f"{e.subject};{e.data}".encode(), "text/csv"))

    def wrap(message, id):
        subject, number = message.body.decode().split(";")
        assert wire.content_type_of(message) == "text/csv"
        assert dict(message.headers)["kind"] in ("test.numbered", b"test.numbered")
        return Event(type="row", source="/csv", id=id, subject=subject, data=1 / int(number))

    bridge.set_wrapper(wrap)
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(3, keys=1))
        await until(lambda: len(received) == 2 and bridge.health().incoming["flow-in"].dead_lettered == 1)
    assert [(event.subject, event.data) for event in received] == [("key-0", 1), ("key-0", 0.5)]


@pytest.mark.parametrize("formatted", [b"bytes", Message(body="text"), Message([("n", 1)])])
async def test_a_formatter_that_makes_no_sendable_message_fails_only_its_event(kafka, formatted):
    bridge = kafka.bridge()
    bridge.set_formatter(lambda event: formatted if event.data else Message(body=b""))
    async with bridge:
        with pytest.raises(PublishError) as raised:
            await bridge.publish_many(numbered(2))
    assert [(failure.position, type(failure.error)) for failure in raised.value.failures] == [(1, TypeError)]


def forwarder(source, target, **settings):
    incoming = {"flow-in": {"forward": "far"}}
    return source.bridge(
        incoming=incoming, outgoing={"far": {"url": target.url, "address": target.address}}, **settings
    )


@pytest.mark.parametrize(
    ("near", "far"), [("memory", "kafka"), ("kafka", "amqp"), ("amqp", "memory"), ("kafka", "kafka")]
)
async def test_forwarding_keeps_bytes_key_and_order(url_of, near, far):
    source, target = Site(url_of(near)), Site(url_of(far))
    odd = Event(type="t", source="/s", data=b"{ not JSON", datacontenttype="application/json", tenant="é")
    sent = [odd, *numbered(300, keys=5)]
    receiver, bridge = target.bridge(), forwarder(source, target)
    bridge.add_decorator(lambda event: event.replace(decorated=True))
    received = collect(receiver)
    async with receiver, bridge:
        await source.publish(sent)
        await until(lambda: len(received) == len(sent))
    assert {event.id: event for event in received} == {event.id: event for event in sent}
    assert_in_order_by_key([event for event in received if event.subject])


@pytest.mark.parametrize("far", ["kafka", "amqp"])
async def test_a_record_key_that_no_attribute_holds_is_forwarded(kafka, url_of, far):
    target, [event] = Site(url_of(far)), numbered(1, keys=1)
    message = wire.encode(event)
    message.key = b"\0\0\0\xff"
    await kafka.send(message)
    async with forwarder(kafka, target), target.reading() as inbox:
        await until(lambda: inbox.deliveries)
    [delivery] = inbox.deliveries
    assert (delivery.key, wire.decode(delivery)) == (message.key, event)


async def test_a_forward_waits_for_the_far_side_and_dead_letters_nothing(sandboxes):
    broker = sandboxes("amqp")
    source, target = Site("memory://"), Site(broker.url)
    bridge, receiver = forwarder(source, target, publish_timeout=0.2, retry={"attempts": 1}), target.bridge()
    received = collect(receiver)
    async with bridge:
        await asyncio.to_thread(broker.kill)
        await source.publish(numbered(3, keys=1))
        await until(lambda: bridge.health().incoming["flow-in"].retried >= 2)
        state = bridge.health().incoming["flow-in"]
        assert (state.in_flight, state.handled, state.dead_lettered) == (3, 0, 0)
        assert "cannot forward to 'far'" in state.error
        await asyncio.to_thread(broker.up)
        async with receiver:
            await until(lambda: set(numbers(received)) == {0, 1, 2}, timeout=90)


async def test_retry_later_does_not_use_up_the_attempts():
    bridge, errors = Bridge(retry={"attempts": 2}), [ValueError(), RetryLater("away"), RetryLater("away")]

    @bridge.on()
    async def handle(event):
        if errors:
            raise errors.pop()

    async with Harness(bridge) as harness:
        await harness.send(*numbered(1))
        assert (bridge.health().incoming["flow-in"].handled, bridge.health().ok) == (1, True)


async def test_the_harness_keeps_two_brokers_apart():
    incoming, outgoing = {"orders": {"forward": "orders"}}, {"orders": {"url": "amqp://far"}}
    async with Harness(Bridge("kafka://near", service="s", incoming=incoming, outgoing=outgoing)) as harness:
        await harness.send(*numbered(1), channel="orders")
    assert len(harness.published(channel="orders")) == 1


@pytest.mark.parametrize(
    ("incoming", "complaint"),
    [
        ({"a": {"forward": "flow-ot"}}, "Did you mean 'flow-out'"),
        ({"a": {"forward": "a"}}, "'a' would read what it forwards"),
        ({"a": {"forward": "b"}, "b": {"forward": ["flow-out", "a"]}}, "would read what it forwards"),
    ],
)
def test_a_forward_that_could_not_work_fails_at_once(incoming, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Bridge(incoming=incoming, outgoing={"a": {}, "b": {}})
