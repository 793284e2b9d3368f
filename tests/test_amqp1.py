import asyncio
import json
import logging
from base64 import b64encode
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime
from uuid import UUID

import proton
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbridge import Bridge, BrokerError, DoNotRetry, Event, PublishError, SettingsError, wire
from flowbridge.connectors.amqp1 import Amqp1Options, sections
from flowbridge.connectors.amqp1 import connection as connection_module
from flowbridge.connectors.amqp1.connection import connecting
from flowbridge.connectors.amqp1.topology import Queue, Topology, unclaimed_of
from flowbridge.connectors.inspection import Place, State
from flowbridge.errors import MessageRefused
from flowbridge.settings import BrokerUrl
from flowbridge.testing.contract import Site, assert_in_order_by_key, collect, numbered, numbers, until
from tests.ledger import dead_letters_of
from tests.sandbox import PASSWORD, USER

ATTRIBUTES = {"specversion": "1.0", "id": "1", "type": "a", "source": "/s"}
HEADERS = {f"cloudEvents:{name}": value for name, value in ATTRIBUTES.items()}


@pytest.fixture
def site(url_of):
    return Site(url_of("amqp1"))


@asynccontextmanager
async def another_program(site):
    async with connecting(BrokerUrl(site.url), Amqp1Options()) as connection:
        yield connection, Topology(connection, Amqp1Options())
    await connection.close()


async def manage(site, *call):
    async with another_program(site) as (_, topology):
        return await topology.ask(*call)


async def take_one(connection, queue):
    link = await connection.attach(await connection.begin(), queue.path, sending=False)
    link.flow(1)
    await connection.until(lambda: link.current)
    return link.current


async def read_as(site, group, count):
    bridge = site.bridge(group)
    received = collect(bridge)
    async with bridge:
        await until(lambda: len(received) >= count)
    return received


def encoded(body, **fields):
    return bytes(proton.Message(body, **fields).encode())


values = st.none() | st.booleans() | st.text() | st.binary() | st.integers(-(2**63), 2**63 - 1) | st.uuids()


@given(st.dictionaries(st.text(), values), st.binary(min_size=1, max_size=600))
def test_proton_reads_what_is_written_and_the_reverse(headers, body):
    theirs = proton.Message()
    theirs.decode(sections.write(wire.Message(list(headers.items()), body, "a/b"), "id"))
    assert (theirs.durable, theirs.inferred, theirs.id, theirs.content_type) == (True, True, "id", "a/b")
    assert (theirs.properties, theirs.body) == (headers, body)
    raw = encoded(body, properties=headers, content_type="a/b", inferred=True, priority=7)
    assert sections.read(raw)[:3] == (headers, body, "a/b")


@given(st.data())
def test_a_damaged_message_raises_nothing_and_can_be_dead_lettered(data):
    raw = bytearray(encoded("text", properties={"a": 1, "b": "c", "d": 1.5}, id=7, content_type="a/b"))
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    headers, body, content_type, _ = sections.read(bytes(raw))
    letter = sections.write(wire.Message(list(headers.items()), body, content_type), "id")
    assert sections.read(letter)[1:3] == (body, content_type)


@pytest.mark.parametrize(
    ("raw", "body"),
    [
        (encoded("naïve"), "naïve".encode()),
        (encoded(b"\x00\xff"), b"\x00\xff"),
        (encoded(None), b""),
        (b"\x00\x53\x75\xa0\x02ab\x00\x53\x75\xa0\x01c", b"abc"),
        (b"\x00\x53\x77\x54\x07", b"7"),
        (b"\x00\x53\x75\xa0\x09short", b"\x00\x53\x75\xa0\x09short"),
    ],
    ids=["text value", "binary value", "none", "two data sections", "a number", "cut short"],
)
def test_bodies(raw, body):
    assert sections.read(raw)[1] == body


async def test_another_programs_message_is_read_and_dead_lettered_whole(site):
    native = {
        "cloudEvents:time": proton.timestamp(1_700_000_000_123),
        "cloudEvents:count": proton.int32(7),
        "trace": UUID(int=1),
        "flowbridge-key": b64encode(b"key").decode(),
    }
    message = proton.Message('{"n": 1}', content_type="application/json", durable=True, correlation_id="c")
    message.properties = HEADERS | native | {"_AMQ_DUPL_ID": "once"}
    bridge, seen = site.bridge(), []

    @bridge.on()
    async def refuse(event):
        seen.append(event)
        raise DoNotRetry("no")

    async with bridge, another_program(site) as (connection, _):
        message.send(await connection.attach(await connection.begin(), site.address, sending=True))
        connection.flush()
        await until(lambda: bridge.health().incoming["flow-in"].dead_lettered)
    moment = datetime(2023, 11, 14, 22, 13, 20, 123_000, UTC)
    assert [(each.data, each.time, each.get_attributes()["count"]) for each in seen] == [
        ({"n": 1}, moment, "7")
    ]
    site.address += ".first.dlq"
    async with site.reading() as inbox:
        await until(lambda: inbox.deliveries)
    (letter,) = inbox.deliveries
    headers = dict(letter.headers)
    assert (letter.body, letter.content_type, letter.key) == (b'{"n": 1}', "application/json", b"key")
    assert headers.items() >= (HEADERS | native | {"cloudEvents:time": moment}).items()
    assert headers["dead-letter-correlation-id"] == "c"
    assert "_AMQ_DUPL_ID" not in headers


async def test_held_events_go_to_the_first_group_alone_even_if_it_left(site):
    await site.publish(numbered(5, keys=1))
    async with site.reading() as inbox:
        await until(lambda: len(inbox.deliveries) == 5)
    later = site.bridge("a-later-one")
    received = collect(later)
    async with later:
        await later.publish_many(numbered(1, keys=1, start=5))
        await until(lambda: received)
    assert numbers(received) == [5]
    assert [event.data for event in await read_as(site, "first", 6)] == list(range(6))


async def test_a_replica_does_not_overtake_the_one_that_has_held_events(site):
    await site.publish(numbered(10, keys=1))
    async with site.reading(max_in_flight=2) as busy:
        await until(lambda: len(busy.deliveries) == 2)
        replica = site.bridge()
        received = collect(replica)
        await replica.start()
        await replica.publish_many(numbered(10, keys=1, start=10))
    try:
        await until(lambda: len(received) == 20)
    finally:
        await replica.stop()
    assert [event.data for event in received] == list(range(20))


async def test_large_held_events_outlast_a_crash(sandboxes):
    sandbox = sandboxes("amqp1")
    site = Site(sandbox.url)
    events = [Event(type="a", source="/s", subject="one", data=bytes([n]) * 300_000) for n in range(3)]
    await site.publish(events)
    await sandbox.restart()
    assert await read_as(site, "first", 3) == events


async def test_an_event_outlasts_more_crashes_than_the_brokers_default_limit(site):
    async with site.reading():
        pass
    await site.publish(numbered(1))
    for _ in range(12):
        async with another_program(site) as (connection, topology), asyncio.timeout(10):
            delivery = await take_one(connection, topology.queue_of(site.address, "first"))
            delivery.local.failed = True  # what a crash counts as
            delivery.update(delivery.MODIFIED)
            delivery.settle()
    assert numbers(await read_as(site, "first", 1)) == [0]


async def test_what_another_programs_consumer_rejects_is_kept_apart(site):
    async with site.reading():
        pass
    await site.publish(numbered(1))
    async with another_program(site) as (connection, topology), asyncio.timeout(10):
        delivery = await take_one(connection, topology.queue_of(site.address, "first"))
        delivery.update(delivery.REJECTED)
        delivery.settle()
        while not await topology.length_of(Queue(None, f"{site.address}:rejected")):
            await asyncio.sleep(0.01)
        assert await topology.length_of(unclaimed_of(site.address)) == 0


async def test_a_deleted_queue_is_made_again_and_misses_nothing_after(site):
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await manage(site, "broker", "destroyQueue", f"{site.address}.first", True)
        await bridge.publish_many(numbered(50, keys=1))
        await until(lambda: len(received) == 50)
    assert [event.data for event in received] == list(range(50))


async def test_a_window_that_is_full_of_bytes_is_not_taken_for_a_silent_broker(site, monkeypatch, caplog):
    monkeypatch.setattr(connection_module, "_MAX_SILENCE", 2)
    bridge, handled = site.bridge(max_in_flight_bytes=1000), []

    @bridge.on()
    async def slow(event):
        await asyncio.sleep(0 if handled else 3.5)
        handled.append(event.id)

    events = [Event(type="a", source="/s", subject="one", data=bytes(200_000)) for _ in range(10)]
    async with bridge:
        await bridge.publish_many(events)
        await until(lambda: len(handled) == 10)
    assert handled == [event.id for event in events]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_a_full_address_refuses_and_keeps_its_own_settings(site):
    limits = {"addressFullMessagePolicy": "FAIL", "maxSizeMessages": 5}
    await manage(site, "broker", "addAddressSettings", site.address, json.dumps(limits))
    async with site.reading():
        pass
    with pytest.raises(PublishError) as raised:
        await site.publish(numbered(50))
    assert all(isinstance(failure.error, MessageRefused) for failure in raised.value.failures)
    confirmed = sorted(set(range(50)) - {failure.position for failure in raised.value.failures})
    assert confirmed
    assert numbers(await read_as(site, "first", len(confirmed))) == confirmed


@pytest.mark.parametrize("value", [object(), "x" * 600_000], ids=["no AMQP type", "too large"])
async def test_a_bad_header_refuses_only_its_message(site, value):
    good = wire.Message(list(HEADERS.items()))
    async with site.connector() as connector:
        sender = await connector.sender(site.address)
        failures = await sender.send([good, wire.Message([("bad", value)]), good])
        await sender.close()
    assert {index: type(error) for index, error in failures.items()} == {1: MessageRefused}


async def test_an_address_that_would_drop_events_fails_the_start(site):
    await manage(site, "broker", "addAddressSettings", site.address, '{"addressFullMessagePolicy": "DROP"}')
    with pytest.raises(BrokerError, match="would drop events"):
        await site.bridge().start()


async def test_without_declare_the_start_names_what_is_missing(site):
    with pytest.raises(BrokerError, match=f"{site.address}.* is missing, and options.declare is false"):
        await site.bridge(options={"declare": False}).start()
    assert await manage(site, f"address.{site.address}", "getAddress") is None
    async with site.bridge() as bridge:
        await bridge.publish_many(numbered(1))
    await read_as(site, "first", 1)
    site.options = {"declare": False}
    await site.publish(numbered(1, start=1))
    assert numbers(await read_as(site, "first", 1)) == [1]


async def test_without_management_it_uses_what_is_there(site):
    async with site.reading():
        pass
    site.options = {"management": False}
    await site.publish(numbered(3))
    assert numbers(await read_as(site, "first", 3)) == [0, 1, 2]
    assert await manage(site, f"queue.{site.address}.first.dlq:unclaimed", "getName") is None


async def test_an_anycast_queue_is_read_by_name_and_never_as_a_group(site):
    site.options = {"queue": site.address}
    with pytest.raises(BrokerError, match="does not exist"):
        await read_as(site, "first", 0)
    site.address += "-anycast"
    queue = {"name": site.address, "address": site.address, "routing-type": "ANYCAST"}
    await manage(site, "broker", "createQueue", json.dumps(queue | {"auto-create-address": True}))
    site.options = {}
    await site.publish(numbered(3))
    with pytest.raises(BrokerError, match="cannot create the queue"):
        await read_as(site, "first", 0)
    site.options = {"queue": site.address}
    assert numbers(await read_as(site, "first", 3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("amqp1://me:secret@one,two", {}, "one host"),
        ("amqp1://me:secret@host/vhost", {}, "no path or query"),
        ("amqp1://me:secret@host?heartbeat=1", {}, "no path or query"),
        ("amqp1://me:secret", {}, "one host"),
        ("amqp1://me:secret@host", {"security": "secret"}, "FastStream has no AMQP 1.0"),
        ("amqp1://me:secret@host", {"queue_type": "classic"}, "queue_type"),
    ],
)
def test_what_does_not_apply_is_refused(url, options, complaint):
    with pytest.raises(SettingsError, match=complaint) as raised:
        Bridge(url, service="s", options=options)
    assert "secret" not in str(raised.value)


async def test_a_wildcard_is_no_address(site):
    with pytest.raises(SettingsError, match="cannot be an address"):
        await site.bridge(address=f"{site.address}.#").start()


@pytest.fixture
def secure(sandboxes, certificates):
    def site(host="127.0.0.1", authority="ca", **login):
        options = {
            "tls": {"ca_file": certificates / f"{authority}.pem"},
            "username": USER,
            "password": PASSWORD,
        }
        return Site(f"amqp1://{host}:{sandboxes('amqp1').port('tls')}", options | login)

    return site


async def test_a_login_over_tls(secure, caplog):
    caplog.set_level(logging.DEBUG)
    site = secure()
    events = [Event(type="a", source="/s", subject="one", data=bytes(200_000)) for _ in range(10)]
    bridge = site.bridge(max_in_flight_bytes=1000)
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(events)
        await until(lambda: len(received) == 10)
    assert received == events
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"password": "not-the-password"}, "Authentication failed"),
        ({"username": None, "password": None}, "amqp:unauthorized-access"),
        ({"username": "unprivileged"}, "permission"),
        ({"authority": "other-ca"}, "certificate verify failed"),
        ({"host": "localhost"}, "Hostname mismatch"),
    ],
)
async def test_a_wrong_login_or_certificate_is_refused(secure, caplog, wrong, complaint):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BrokerError, match=complaint) as raised:
        await secure(**wrong).bridge().start()
    shown = caplog.text + repr(raised.value) + repr(raised.value.__cause__)
    assert (wrong.get("password") or PASSWORD) not in shown


async def test_watching_waits_for_a_group_and_takes_nothing_from_it(site):
    await site.publish(numbered(1))
    notes = []
    async with site.connector() as connector:
        inspector, place = connector.inspector(), Place(site.address)
        watching = inspector.watch(place, from_start=False, follow=True, shared=False, tell=notes.append)
        async with aclosing(watching):
            ready = asyncio.ensure_future(anext(watching))
            await until(lambda: notes)
            await site.publish(numbered(1, start=1))
            assert await inspector.state(place) == State(True, True, 2)
            assert numbers(await read_as(site, "first", 2)) == [0, 1]
            assert await ready == []
            await site.publish(numbered(1, start=2))
            assert [wire.decode(each).data for each in await anext(watching)] == [2]
    assert numbers(await read_as(site, "first", 1)) == [2]


async def test_dead_letters_are_listed_and_replayed_to_their_group_alone(site):
    bridge, other = site.bridge(), site.bridge("other")
    got_other = collect(other)

    @bridge.on()
    async def refuse(_):
        raise DoNotRetry("no")

    async with bridge, other:
        await bridge.publish_many(numbered(4, keys=1))
        await until(lambda: bridge.health().incoming["flow-in"].dead_lettered == 4 and len(got_other) == 4)
    place = Place(site.address, "first", f"{site.address}.first.dlq")
    async with site.connector() as connector:
        inspector = connector.inspector()
        for replayed in (slice(0), slice(1, 3)):
            async with inspector.dead_letters(place) as box:
                letters = [letter async for batch in box.read() for letter in batch]
                assert [wire.decode(each).data for each in letters] == [0, 1, 2, 3]
                await box.replay(letters[replayed], letters[replayed])
        assert await inspector.state(place) == State(True, True, 2, 2, is_read=False)
        assert (await inspector.state(Place(site.address, "other"))).backlog == 0
    assert numbers(await read_as(site, "first", 2)) == [1, 2]
    async with dead_letters_of(site) as reader:
        left = collect(reader)
        await until(lambda: len(left) == 2)
    assert numbers(left) == [0, 3]


async def test_the_order_holds_when_an_address_starts_to_page(site):
    for limit in range(100, 400, 20):
        site = Site(site.url)
        await manage(
            site, "broker", "addAddressSettings", site.address, json.dumps({"maxSizeMessages": limit})
        )
        bridge = site.bridge()
        received = collect(bridge)
        async with bridge:
            await bridge.publish_many(numbered(600, keys=20))
            await until(lambda: len(received) == 600)  # noqa: B023
        assert_in_order_by_key(received)
