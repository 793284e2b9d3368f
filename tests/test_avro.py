"""Against a real Apicurio registry, and Confluent's own serializer."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext
from pydantic import BaseModel

from flowbridge import Bridge, BrokerError, Event, InvalidEvent, SettingsError
from flowbridge.avro import Avro
from flowbridge.sql import Store
from flowbridge.testing import Harness
from flowbridge.testing.contract import collect, until
from flowbridge.wire import Message
from tests.engines.test_spi import Recorder

AVRO = "application/avro"
CONTEXT = SerializationContext("orders", "value")
BY_TOPIC = {"subject.name.strategy": lambda context, name: f"{context.topic}-{name}"}
SCHEMA = {
    "type": "record",
    "name": "Order",
    "namespace": "com.acme",
    "fields": [
        {"name": "note", "type": ["null", "string"], "default": None},
        {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
        {"name": "placed", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}
DATA = {"note": "☃", "total": Decimal("249.90"), "placed": datetime(2026, 1, 1, tzinfo=UTC)}


class Note(Enum):
    SNOW = "☃"


class Order(BaseModel):
    note: str | None
    total: Decimal
    placed: datetime


@pytest.fixture
def registry(url_of):
    return url_of("registry")


@pytest.fixture
def confluent(registry):
    with SchemaRegistryClient({"url": registry}) as client:
        yield client


@pytest.fixture
def framed(confluent):
    return AvroSerializer(confluent, json.dumps(SCHEMA), conf=BY_TOPIC)(DATA, CONTEXT)


def event(data, **attributes):
    return Event(source="/s", data=data, **{"type": "order", "datacontenttype": AVRO} | attributes)


@pytest.mark.parametrize("mode", ["binary", "structured"])
@pytest.mark.parametrize("site", ["kafka"], indirect=True)
async def test_the_bytes_agree_both_ways_with_confluents(site, mode, registry, confluent, framed):
    bridge, typed = site.bridge(mode=mode), []
    Avro(bridge, registry, {"order": SCHEMA}, {"order": "orders-com.acme.Order"})
    received = collect(bridge)

    @bridge.on()
    async def keep(event: Event[Order]):
        typed.append(event.data)

    async with bridge:
        await bridge.publish_many([event(DATA | {"note": Note.SNOW}), event(Order(**DATA)), event(framed)])
        await until(lambda: len(typed) == 3)
    assert [(each.body, each.data) for each in received] == [(framed, DATA)] * 3
    assert typed == [Order(**DATA)] * 3
    assert AvroDeserializer(confluent, conf=BY_TOPIC)(received[0].body, CONTEXT) == DATA


async def test_plain_avro_whose_schema_has_references_is_read(registry, confluent):
    money, subject = (
        {"type": "record", "name": "Money", "fields": [{"name": "cents", "type": "int"}]},
        uuid4().hex,
    )
    confluent.register_schema(subject, Schema(json.dumps(money)))
    fields = [{"name": name, "type": "Money"} for name in ("net", "tax")]
    text = json.dumps({"type": "record", "name": f"Invoice{subject}", "fields": fields})
    serialize = AvroSerializer(
        confluent, Schema(text, "AVRO", [SchemaReference("Money", subject, 1)]), conf=BY_TOPIC
    )
    bridge, data = (
        Bridge(plain={"type": "t", "source": "/s", "datacontenttype": AVRO}),
        {"net": {"cents": 9}, "tax": {"cents": 1}},
    )
    Avro(bridge, registry)
    received = collect(bridge)
    async with Harness(bridge, timeout=30) as harness:
        await harness.send(Message(body=serialize(data, CONTEXT)))
    assert [each.data for each in received] == [data], harness.dead_letters()


async def test_a_received_event_keeps_its_bytes_unless_its_data_is_changed(registry, framed, tmp_path):
    bridge = Bridge()
    Avro(bridge, registry, {"order": SCHEMA})
    store = Store(bridge, f"sqlite:///{tmp_path}/a.db")

    @bridge.on()
    async def pass_on(received):
        await bridge.publish(received)
        received.data["note"] = None
        with store.begin() as transaction:
            store.publish(transaction, received.replace(subject="changed"))

    async with Harness(bridge, timeout=30) as harness:
        await harness.send(event(framed))
    same, changed = harness.published()
    assert (same.body, changed.body[5:]) == (framed, b"\0" + framed[10:])


async def test_an_engine_gets_avro_as_json(registry, framed):
    engine, started = Recorder(), []
    Avro(engine.bridge, registry)
    engine.attach("order", start="order", key=lambda event: started.append(event) or 1, data_type=Order)
    assert await engine.take(event(framed), event({}, datacontenttype="application/json")) == [
        ("start", "order:1")
    ]
    assert [(each.datacontenttype, each.as_type(Order).data) for each in started] == [
        ("application/json", Order(**DATA))
    ]


async def test_bytes_that_cannot_be_read_are_dead_lettered_with_the_cause(registry, framed):
    bridge = Bridge()
    Avro(bridge, registry)
    bridge.subscribe(lambda event: event.data)
    cases = {
        b"\x01" + framed[1:]: "does not start with a zero",
        b"\0\xff\xff\xff\xff": "does not start with a zero and a schema id",
        framed[:-1]: "not the Avro that its schema says",
        framed + b"x": "longer than",
        b"\0\x7f\0\0\0": "does not know the id",
    }
    async with Harness(bridge, timeout=30) as harness:
        await harness.send(*(event(body, dataschema="http://127.0.0.1:1/") for body in cases))
    assert len(harness.dead_letters()) == len(cases)
    for letter in harness.dead_letters():
        assert cases[letter.message.body] in letter.reason


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (event(DATA | {"note": ["secret"]}), "see the field com.acme.Order.note"),
        (event(DATA | {"extra": "secret"}), "a field that the schema lacks"),
        (event({"note": "secret"}), "see the field com.acme.Order.total"),
        (event(DATA | {"placed": 12.99}), "see the field com.acme.Order.placed"),
        (event(DATA, type="other"), "has no Avro schema"),
    ],
)
async def test_data_that_does_not_fit_is_refused(registry, sent, complaint):
    bridge = Bridge()
    Avro(bridge, registry, {"order": SCHEMA})
    async with bridge:
        with pytest.raises(InvalidEvent, match=complaint) as raised:
            await bridge.publish(sent)
    assert "secret" not in str(raised.value)


async def test_a_registry_that_is_down_is_waited_for(registry, framed, unused_tcp_port):
    place = urlsplit(registry)
    bridge = Bridge(retry={"attempts": 1}, address="loop", lifecycle=False)
    Avro(bridge, f"http://user:secret@127.0.0.1:{unused_tcp_port}{place.path}")
    received = collect(bridge)

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(place.hostname, place.port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with bridge:
        await bridge.publish(event(framed))
        await until(lambda: bridge.health().incoming["flow-in"].retried >= 3)
        error = bridge.health().incoming["flow-in"].error
        assert ("registry" in error, "secret" in error) == (True, False)
        server = await asyncio.start_server(relay, "127.0.0.1", unused_tcp_port)
        await until(lambda: received)
        assert (received[0].data, bridge.health().incoming["flow-in"].dead_lettered) == (DATA, 0)
    server.close()


async def test_what_is_wrong_with_the_set_up_is_named(unused_tcp_port, tmp_path):
    with pytest.raises(SettingsError, match="Avro schema for 'order': FileNotFoundError"):
        Avro(Bridge(), "http://127.0.0.1", {"order": tmp_path / "order.avsc"})
    Avro(bridge := Bridge(), "user:secret@127.0.0.1")
    with pytest.raises(SettingsError, match="must start with http"):
        await bridge.start()
    Avro(bridge := Bridge(), f"http://127.0.0.1:{unused_tcp_port}", {"order": SCHEMA})
    with pytest.raises(BrokerError, match=r"cannot register 'com\.acme\.Order'"):
        await bridge.start()
