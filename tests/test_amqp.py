import asyncio
from datetime import UTC, datetime

import aio_pika
import aiormq
import pamqp.encode
import pytest
from cloudevents.core.bindings import rabbitmq as binding
from cloudevents.core.v1.event import CloudEvent

from flowbridge import BrokerError, DoNotRetry, Event, MessageRefused, PublishError, RetryLater
from flowbridge.connectors.amqp import feed
from flowbridge.errors import is_outage
from flowbridge.testing.contract import Site, collect, numbered, numbers, until

HEADERS = {
    "cloudEvents:specversion": "1.0",
    "cloudEvents:id": "1",
    "cloudEvents:source": "/s",
    "cloudEvents:type": "t",
}


@pytest.fixture
async def raw(amqp):
    async with await aio_pika.connect(amqp.url) as connection:
        yield await connection.channel()


async def first_message(queue):
    async with asyncio.timeout(30), queue.iterator(no_ack=True) as messages:
        return await anext(messages)


async def send(raw, site, message):
    await (await raw.get_exchange(site.address)).publish(message, "any.type")


def inbox(bridge):
    return bridge.health().incoming["flow-in"]


@pytest.mark.parametrize("mode", ["binary", "structured"])
async def test_a_raw_client_with_the_sdk_reads_what_the_bridge_writes(amqp, raw, mode):
    sent = Event(type="a.b", source="/é", flowinstanceid="i", data={"note": "☃"})
    async with amqp.bridge(mode=mode, header_prefix="ce-") as bridge:
        queue = await raw.declare_queue(exclusive=True)
        await queue.bind(amqp.address, "a.*")
        await bridge.publish(sent)
    message = await first_message(queue)
    read = binding.from_rabbitmq_event(
        binding.RabbitMQMessage(message.headers, message.content_type, message.body)
    )
    assert (read.get_attributes(), read.get_data()) == (sent.get_attributes(), sent.data)
    assert (message.routing_key, message.delivery_mode) == ("a.b", aio_pika.DeliveryMode.PERSISTENT)


@pytest.mark.parametrize("write", [binding.to_binary_event, binding.to_structured_event])
async def test_the_bridge_reads_what_a_raw_client_with_the_sdk_writes(amqp, raw, write):
    sent = CloudEvent({"type": "a.b", "source": "/é", "flowinstanceid": "i"}, {"note": "☃"})
    message = write(sent)
    bridge = amqp.bridge()
    received = collect(bridge)
    async with bridge:
        await send(
            raw,
            amqp,
            aio_pika.Message(message.body, headers=message.headers, content_type=message.content_type),
        )
        await until(lambda: received)
    assert (received[0].get_attributes(), received[0].data) == (sent.get_attributes(), sent.get_data())


@pytest.mark.parametrize("section", [b"\x00\x53\x77\xa1\x08", b"\x00\x53\x77\xb1\x00\x00\x00\x08"])
async def test_an_amqp_1_0_value_is_unwrapped_and_native_types_are_read(amqp, raw, section):
    moment = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
    headers = HEADERS | {"cloudEvents:time": moment, "cloudEvents:urgent": True, "cloudEvents:shelf": -4}
    bridge = amqp.bridge()
    received = collect(bridge)
    async with bridge:
        message = aio_pika.Message(
            section + b'{"a": 1}', headers=headers, content_type="application/json", type="amqp-1.0"
        )
        await send(raw, amqp, message)
        await until(lambda: received)
    assert (received[0].data, received[0].time) == ({"a": 1}, moment)
    assert received[0].extensions == {"urgent": "true", "shelf": "-4"}


async def test_existing_topology_is_used_and_what_is_missing_is_named(amqp, raw):
    queue_name = f"{amqp.address}-legacy"
    bridge = amqp.bridge(options={"declare": False, "queue": queue_name})
    received = collect(bridge)
    with pytest.raises(
        BrokerError, match=f"(?s)exchange '{amqp.address}' does not.*queue '{queue_name}' does not"
    ):
        await bridge.start()
    exchange = await raw.declare_exchange(amqp.address, "topic", durable=True)
    await (await raw.declare_queue(queue_name, durable=True)).bind(exchange, "test.*")
    await raw.declare_queue(f"{amqp.address}.first.dlq", durable=True)
    async with bridge:
        await bridge.publish_many(numbered(1))
        with pytest.raises(PublishError, match="no queue is bound"):
            await bridge.publish(Event(type="unbound", source="/s"))
        await until(lambda: received)


async def test_events_are_held_even_on_an_exchange_that_someone_else_declared(amqp, raw):
    await raw.declare_exchange(amqp.address, "topic", durable=True)
    events = numbered(100, keys=1)
    await amqp.publish([events[0], *events])  # one id in flight twice
    bridge = amqp.bridge()
    received = collect(bridge)
    async with bridge:
        await until(lambda: len(received) == 101)
    assert [event.data for event in received] == [0, *range(100)]


async def test_two_new_groups_do_not_split_the_held_events(amqp):
    await amqp.publish(numbered(50, keys=1))
    async with amqp.reading(max_in_flight=10) as first:
        await until(lambda: first.deliveries)
    second = amqp.bridge("second")
    got_second = collect(second)
    async with second:
        await second.publish_many(numbered(1, start=50))
        await until(lambda: got_second)
    async with amqp.reading() as first:
        await until(lambda: len(first.deliveries) == 50)
    assert (first.numbers(), numbers(got_second)) == (list(range(50)), [50])


async def test_the_consumer_of_a_deleted_queue_subscribes_again(amqp, raw):
    bridge = amqp.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(100, keys=5))
        await until(lambda: len(received) == 100)
        await raw.queue_delete(f"{amqp.address}.first")
        await bridge.publish_many(numbered(100, keys=5, start=100))
        await until(lambda: len(received) >= 200 and inbox(bridge).consuming)
    assert numbers(received) == list(range(200))


async def test_publishing_recovers_when_the_broker_closes_its_channel(amqp, raw):
    bridge = amqp.bridge()
    received = collect(bridge)
    async with bridge:
        await raw.exchange_delete(amqp.address)
        await bridge.publish_many(numbered(20, keys=1))
        await until(lambda: len(received) == 20)
    assert [event.data for event in received] == list(range(20))


async def test_a_message_outlasts_more_than_twenty_redeliveries(amqp):
    for attempt in range(23):
        async with amqp.reading() as reader:
            if attempt == 0:
                await amqp.publish(numbered(1))
            await until(lambda: reader.deliveries, timeout=10)
    assert reader.numbers() == [0]


async def test_what_the_broker_cannot_carry_fails_alone(amqp):
    events = numbered(7, keys=1)
    events[1] = events[1].replace(data="x" * 17_000_000)
    events[3] = events[3].replace(note="é" * 70_000)
    events[5] = events[5].replace(type="t" * 300)
    bridge = amqp.bridge(max_event_bytes=20_000_000)
    received = collect(bridge)
    async with bridge:
        with pytest.raises(PublishError, match="broker's limit") as raised:
            await bridge.publish_many(events)
        await until(lambda: 6 in numbers(received))
    assert [(each.position, type(each.error)) for each in raised.value.failures] == [
        (at, MessageRefused) for at in (1, 3, 5)
    ]
    assert list(dict.fromkeys(event.data for event in received)) == [0, 2, 4, 6]


@pytest.mark.parametrize("padding", [0, 130_800], ids=["small", "headers fill their frame"])
async def test_a_dead_letter_keeps_its_bytes_and_headers(amqp, raw, padding):
    headers = HEADERS | {"null": None, "nested": {"list": [1, bytearray(b"\xff")]}, "padding": "x" * padding}
    bridge = amqp.bridge()

    @bridge.on()
    async def refuse(_):
        raise DoNotRetry("refused")

    async with bridge:
        await raw.queue_delete(f"{amqp.address}.first.dlq")
        await send(
            raw, amqp, aio_pika.Message(b"\x00\xff", headers=headers, content_type="a/b", message_id="m")
        )
        await until(lambda: inbox(bridge).dead_lettered)
    letter = await first_message(await raw.get_queue(f"{amqp.address}.first.dlq"))
    assert (letter.body, letter.content_type) == (b"\x00\xff", "a/b")
    assert letter.headers.items() >= headers.items()
    assert letter.headers["dead-letter-reason"] == "refused"
    assert letter.headers.get("dead-letter-routing-key") == (None if padding else "any.type")


async def test_health_shows_a_queue_that_a_header_name_blocks(amqp, raw, monkeypatch):
    bridge = amqp.bridge()
    collect(bridge)
    write = pamqp.encode.short_string
    async with bridge:
        monkeypatch.setattr(
            pamqp.encode, "short_string", lambda text: b"\x01\xff" if text == "bad" else write(text)
        )
        await send(raw, amqp, aio_pika.Message(b"", headers={"bad": "name"}))
        await until(lambda: inbox(bridge).error)
        for _ in range(100):
            assert not bridge.health().ok
            await asyncio.sleep(0.01)
        assert "utf-8" in inbox(bridge).error


@pytest.mark.parametrize("limit", ["_MAX_PAUSE", "_LEASE"])
async def test_slow_handlers_get_a_fresh_start_before_the_broker_gives_up(amqp, monkeypatch, limit):
    monkeypatch.setattr(feed, limit, 0.1)
    opened, open_feed = [], feed.AmqpFeed.open
    monkeypatch.setattr(feed.AmqpFeed, "open", lambda self: opened.append(self) or open_feed(self))
    bridge, calls = amqp.bridge(max_in_flight_bytes=100_000), []

    @bridge.on()
    async def slow(event):
        calls.append(event.data)
        await asyncio.sleep(2.5 if event.data == 0 else 0)

    async with bridge:
        await bridge.publish_many(event.replace(padding="x" * 50_000) for event in numbered(200, keys=1))
        await until(lambda: 199 in calls)
    assert len(opened) > 1
    assert calls == list(range(200))


async def test_plain_competing_consumers_are_a_setting(amqp):
    site = Site(amqp.url, {"single_active_consumer": False, "queue_type": "classic"})
    one, two = site.bridge(), site.bridge()
    got_one, got_two = collect(one), collect(two)
    async with one, two:
        await one.publish_many(numbered(1000))
        await until(lambda: len(got_one) + len(got_two) == 1000)
    assert got_one
    assert got_two


async def test_attempts_add_up_across_fresh_starts(amqp, monkeypatch):
    monkeypatch.setattr(feed, "_LEASE", 0.3)
    monkeypatch.setattr(feed, "_MAX_PAUSE", 0.1)
    bridge, calls = amqp.bridge(retry={"attempts": 4, "delay": 60, "max_delay": 60}), []
    bridge.subscribe(lambda event: calls.append(event) or 1 / 0)
    async with bridge:
        await bridge.publish_many(numbered(1))
        await until(lambda: inbox(bridge).dead_lettered)
    assert len(calls) == 4


async def test_a_stuck_event_among_the_held_ones_does_not_stall_new_keys(amqp):
    await amqp.publish(numbered(1, keys=1))
    bridge, handled = amqp.bridge(stop_timeout=0.01), []

    @bridge.on()
    async def hang_on_the_first(event):
        await (asyncio.sleep(0) if event.data else asyncio.Event().wait())
        handled.append(event.data)

    async with bridge:
        await bridge.publish_many(numbered(5, keys=9, start=1))
        await until(lambda: len(handled) == 5)
    assert sorted(handled) == [1, 2, 3, 4, 5]


async def test_a_named_queue_is_read_without_being_bound(amqp, raw):
    queue = await raw.declare_queue(f"{amqp.address}-mine", durable=True)
    bridge = amqp.bridge(options={"queue": queue.name})
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(3))
        await raw.default_exchange.publish(aio_pika.Message(b"", headers=HEADERS), queue.name)
        await until(lambda: received)
    assert [event.type for event in received] == ["t"]


async def test_a_burst_of_acknowledgements_just_before_a_stop_is_not_dropped(amqp):
    """A quorum queue's channel holds back what exceeds 32 commands, and forgets it if it closes."""
    bridge = amqp.bridge(retry={"delay": 60, "max_delay": 60})
    waiting, go = [], asyncio.Event()

    @bridge.on()
    async def handle(event):
        if event.data == 0:
            raise ConnectionError  # it stays unfinished, so each of the others is acknowledged singly
        waiting.append(event)
        await go.wait()

    async with bridge:
        await bridge.publish_many(numbered(200))
        await until(lambda: len(waiting) == 199)
        go.set()

    successor = amqp.bridge(concurrency=1)
    received = collect(successor)
    async with successor:
        await successor.publish_many(numbered(1, start=200))
        await until(lambda: 200 in numbers(received))
    assert numbers(received) == [0, 200]


async def test_a_queue_that_would_discard_an_event_has_it_dead_lettered_first(amqp, raw):
    queue = await raw.declare_queue(
        f"{amqp.address}.first", durable=True, arguments={"x-queue-type": "quorum"}
    )
    bridge, calls = amqp.bridge(), []

    @bridge.on()
    async def wait(event):
        calls.append(event)
        raise RetryLater("the database is away")

    for start in range(25):
        async with bridge:
            if not start:
                await bridge.publish_many(numbered(3, keys=1))
            await until(lambda: calls or inbox(bridge).dead_lettered == 3)
            if not calls:
                break
        calls.clear()
    letter = await first_message(await raw.get_queue(f"{queue.name}.dlq"))
    assert "x-delivery-limit" in letter.headers["dead-letter-reason"]


async def test_a_full_queue_fails_a_publish_in_a_way_that_an_emit_waits_out(amqp, raw):
    async with amqp.bridge() as bridge:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        await (await raw.declare_queue(exclusive=True, arguments=full)).bind(amqp.address, "#")
        with pytest.raises(PublishError, match="a queue is full") as raised:
            await bridge.publish(numbered(1)[0])
    assert is_outage(raised.value)


class WithoutId(aiormq.spec.Basic.Properties):
    """By itself the client would invent one."""

    def marshal(self):
        return aiormq.spec.Basic.Properties().marshal()


async def test_plain_messages_that_are_alike_and_have_no_message_id_are_no_duplicates(amqp):
    bridge = amqp.bridge(plain={"type": "charge", "source": "/till"})
    received = collect(bridge)
    async with bridge, aiormq.Connection(amqp.url) as connection:
        channel = await connection.channel()
        for _ in range(2):
            await channel.basic_publish(b"10", exchange=amqp.address, properties=WithoutId())
        await until(lambda: len(received) == 2)
    assert received[0].id != received[1].id
