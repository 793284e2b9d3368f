import pickle
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.descriptor_pb2 import DescriptorProto
from google.protobuf.source_context_pb2 import SourceContext
from pydantic import BaseModel, Discriminator, Field, SecretStr, field_serializer

from flowbridge import Bridge, Event, InvalidEvent, wire
from flowbridge.testing import Harness
from flowbridge.testing.contract import until
from tests.sandbox import ROOT

JSON = "application/json"


@dataclass
class Line:
    sku: UUID
    price: Decimal


class Order(BaseModel, strict=True):
    placed: datetime
    lines: list[Line]


ORDER = Order(placed=datetime(2026, 1, 1, tzinfo=UTC), lines=[Line(UUID(int=1), Decimal("1.10"))])


def event(data, **attributes):
    return Event(source="/s", data=data, **{"type": "t"} | attributes)


@pytest.mark.parametrize("mode", ["binary", "structured"])
async def test_models_and_protobuf_messages_arrive_as_their_types(site, mode):
    bridge, received, message = site.bridge(mode=mode), [], SourceContext(file_name="é")

    @bridge.on("model")
    async def model(event: Event[Order]):
        received.append(event.data)

    @bridge.on("message")
    def protobuf(event: "Event[SourceContext]"):
        received.append((event.datacontenttype, event.data))

    async with bridge:
        await bridge.publish_many(
            [
                event(ORDER, type="model", subject="k"),
                event(message, type="message", subject="k"),
                event(message, type="message", subject="k", datacontenttype=JSON),
            ]
        )
        await until(lambda: len(received) == 3)
    assert received == [ORDER, ("application/protobuf", message), (JSON, message)]
    assert str(received[0].lines[0].price) == "1.10"


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (
            event({"placed": "2026-01-01T00:00:00Z", "lines": [{"sku": UUID(int=1), "price": "secret"}]}),
            "'lines.0.price'",
        ),
        (event(None), "does not fit Order"),
        (event(b"{secret", datacontenttype=JSON), "Invalid JSON"),
        (event("secret"), "does not fit Order"),
        (event({"lines": [{}] * 1000}), "and 1996 more"),
    ],
)
async def test_a_payload_that_does_not_fit_is_dead_lettered_at_once(sent, reason, caplog):
    bridge = Bridge()

    @bridge.on()
    async def handle(event: Event[Order]):
        pytest.fail("it must not be called")

    async with Harness(bridge) as harness:
        await harness.send(sent)
        assert bridge.health().incoming["flow-in"].retried == 0
    assert reason in harness.dead_letters()[0].reason
    assert "secret" not in caplog.text


async def test_every_kind_of_handler_gets_its_own_type():
    bridge, received = Bridge(), []

    class Handler:
        async def __call__(self, event: "Event[set[int]]"):
            received.append(event.data)

        def method(self, event: Event[tuple[int, ...]], other: "Unknown" = None):  # noqa: F821
            received.append(event.data)

    async def with_more(first, event: Event[list[float]]):
        received.append(event.data)

    async def raw(event: Event[bytes]):
        received.append(event.data)

    async def unresolved(event: "Unknown"):  # noqa: F821
        received.append(event.data)

    for handler in (Handler(), Handler().method, partial(with_more, 1), raw, unresolved):
        bridge.subscribe(handler)
    async with Harness(bridge) as harness:
        await harness.send(event([1]))
    assert list(map(repr, received)) == ["{1}", "(1,)", "[1.0]", "b'[1]'", "[1]"]


def test_an_annotation_that_cannot_be_honoured_is_refused():
    def unknown(event: "Event[Unknown]"):  # noqa: F821
        pass

    def opaque(event: Event[Bridge]):
        pass

    for handler, complaint in ((unknown, "'Unknown' is not defined"), (opaque, "pydantic validates")):
        with pytest.raises(TypeError, match=complaint):
            Bridge().subscribe(handler)


def test_a_typed_event_keeps_its_bytes_unless_its_data_is_changed():
    body = b'\xef\xbb\xbf{ "placed": "2026-01-01T00:00:00Z", "lines": [], "unknown": 1.10 }'
    typed = pickle.loads(pickle.dumps(event(body, datacontenttype=JSON).as_type(Order))).replace(subject="k")
    assert typed.body == body
    assert wire.from_json(wire.to_json(typed)).body == body[3:]
    typed.data.lines += ORDER.lines
    assert wire.from_json(wire.to_json(typed)).as_type(Order).data == ORDER


@pytest.mark.parametrize("message", [SourceContext(file_name="a"), DescriptorProto.ExtensionRange(start=1)])
def test_protobuf_in_confluents_framing_is_read(message):
    serializer = ProtobufSerializer(type(message), SchemaRegistryClient.new_client({"url": "mock://"}))
    framed = serializer(message, SerializationContext("topic", "value"))
    assert event(framed, datacontenttype="application/x-protobuf").as_type(type(message)).data == message


@pytest.mark.parametrize("body", [b"\xff", b"\x00\x00", b"\x0a\x05a"])
def test_bytes_that_are_no_protobuf_are_invalid(body):
    with pytest.raises(InvalidEvent, match="does not fit SourceContext"):
        event(body).as_type(SourceContext)


def test_a_long_decimal_is_exact():
    body = b'{"sku": "%s", "price": 12345678901234567.89}' % str(UUID(int=1)).encode()
    assert str(event(body, datacontenttype=JSON).as_type(Line).data.price) == "12345678901234567.89"


def test_a_default_that_differs_each_time_is_no_change():
    class Stamped(BaseModel):
        total: int
        id: UUID = Field(default_factory=uuid4)

    typed = event({"total": 1, "unknown": 2}).as_type(Stamped)
    assert typed.body == b'{"total":1,"unknown":2}'
    typed.data.total = 3
    assert typed.body.startswith(b'{"total":3,"id"')


def test_no_value_is_named_in_an_error():
    class Card(BaseModel):
        kind: Literal["card"]

    class Cash(BaseModel):
        kind: Literal["cash"]

    for kind in (Annotated[Card | Cash, Discriminator("kind")], DescriptorProto.ExtensionRange):
        with pytest.raises(InvalidEvent, match=r"tag|'start'") as raised:
            event({"kind": "secret", "start": "secret"}).as_type(kind)
        assert "secret" not in str(raised.value)


def test_type_checkers_know_the_data(tmp_path):
    program = """
from decimal import Decimal
from flowbridge import Bridge, Event
@Bridge().on("t")
async def handle(event: Event[Decimal]) -> None:
    reveal_type(event.data)
reveal_type(Event().as_type(int).data)
"""
    (path := tmp_path / "handlers.py").write_text(program)
    report = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True
    ).stdout
    assert ('"decimal.Decimal"' in report, 'int"' in report, "error" in report) == (True, True, False), report


def test_a_secret_is_refused_rather_than_sent_as_asterisks():
    class Card(BaseModel):
        number: SecretStr

    class Revealed(Card):
        @field_serializer("number", when_used="json")
        def _reveal(self, number):
            return number.get_secret_value()

    def body_of(data):
        return Event(type="a", source="/s", data=data).body

    with pytest.raises(InvalidEvent, match="secret would be sent as asterisks"):
        body_of({"cards": [Card(number="4111")]})
    assert body_of(Revealed(number="4111")) == b'{"number":"4111"}'
    assert body_of({"shown": "*" * 10}) == b'{"shown":"**********"}'


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_names_that_only_the_type_checker_knows_need_no_quotes():
    def typed(event: Event[int], other: Unknown = None): ...  # noqa: F821
    def untyped(event: Unknown): ...  # noqa: F821
    def unresolved(event: Event[Unknown]): ...  # noqa: F821

    assert [Bridge().subscribe(each).data_type for each in (typed, untyped)] == [int, None]
    with pytest.raises(TypeError, match="cannot read the annotation"):
        Bridge().subscribe(unresolved)
