"""Messages that the peers in interop/ really sent, byte for byte."""

import json
from datetime import UTC, datetime
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbridge import Event, wire
from flowbridge.wire import Message
from flowbridge.wire.amqp_values import unwrap_amqp_1_0

COMMON = {
    "specversion": "1.0",
    "id": "1",
    "source": "/shop",
    "type": "com.acme.order.placed",
    "time": datetime(2026, 3, 1, 12, tzinfo=UTC),
}
JSON, TEXT = {"datacontenttype": "application/json"}, {"datacontenttype": "text/plain"}
EXTENSIONS = {"tenant": "acme", "urgent": "true", "attempt": "-3"}
ORDER = {"order": 42, "lines": [{"sku": "A-1", "price": 9.5}], "gift": False, "note": None}
WORDS = "Grüße, 世界 🌍"
VALUE_SECTION = b"\x00Sw"

SMALLRYE_NO_DATA = Message(
    [
        ("ce_specversion", b"1.0"),
        ("ce_id", b"1"),
        ("ce_type", b"com.acme.order.placed"),
        ("ce_source", b"/shop"),
        ("ce_datacontenttype", b"text/plain"),
        ("content-type", b"text/plain"),
        ("ce_time", b"2026-03-01T12:00:00Z"),
    ]
)
SMALLRYE_STRUCTURED = Message(
    [("content-type", b"application/cloudevents+json; charset=UTF-8")],
    b'{"specversion":"1.0","type":"com.acme.order.placed","source":"/shop","id":"1",'
    b'"time":"2026-03-01T12:00:00Z","datacontenttype":"application/json",'
    b'"urgent":true,"attempt":-3,"tenant":"acme",'
    b'"data":{"order":42,"lines":[{"sku":"A-1","price":9.5}],"gift":false,"note":null}}',
)
SMALLRYE_STRUCTURED_NO_DATA = Message(
    [("content-type", b"application/cloudevents+json; charset=UTF-8")],
    b'{"specversion":"1.0","type":"com.acme.order.placed","source":"/shop","id":"1",'
    b'"time":"2026-03-01T12:00:00Z","data":null}',
)
JAVA_NON_ASCII = Message(
    [
        ("ce_specversion", b"1.0"),
        ("ce_id", b"1"),
        ("ce_source", b"/shop"),
        ("ce_type", b"com.acme.order.placed"),
        ("content-type", b"application/json"),
        ("ce_subject", b"Gr\xc3\xbc\xc3\x9fe, \xe4\xb8\x96\xe7\x95\x8c \xf0\x9f\x8c\x8d"),
        ("ce_time", b"2026-03-01T12:00:00Z"),
        ("ce_greeting", b"Gr\xc3\xbc\xc3\x9fe, \xe4\xb8\x96\xe7\x95\x8c \xf0\x9f\x8c\x8d"),
    ],
    b'{"Gr\xc3\xbc\xc3\x9fe, \xe4\xb8\x96\xe7\x95\x8c \xf0\x9f\x8c\x8d":'
    b'"Gr\xc3\xbc\xc3\x9fe, \xe4\xb8\x96\xe7\x95\x8c \xf0\x9f\x8c\x8d"}',
)
JAVA_JSON_IN_BASE64 = Message(
    [("content-type", b"application/cloudevents+json")],
    b'{"specversion":"1.0","id":"1","source":"/shop","type":"com.acme.order.placed",'
    b'"datacontenttype":"application/vnd.acme.order+json","time":"2026-03-01T12:00:00Z","data_base64":'
    b'"eyJvcmRlciI6NDIsImxpbmVzIjpbeyJza3UiOiJBLTEiLCJwcmljZSI6OS41fV0sImdpZnQiOmZhbHNlLCJub3RlIjpudWxsfQ=="}',
)
GO_NO_DATA = Message(
    [
        ("ce_id", b"1"),
        ("ce_source", b"/shop"),
        ("ce_specversion", b"1.0"),
        ("ce_type", b"com.acme.order.placed"),
        ("ce_time", b"2026-03-01T12:00:00Z"),
    ]
)
GO_STRUCTURED = Message(
    [("content-type", b"application/cloudevents+json")],
    b'{"specversion":"1.0","id":"1","source":"/shop","type":"com.acme.order.placed",'
    b'"datacontenttype":"application/json","time":"2026-03-01T12:00:00Z",'
    b'"data":{"order":42,"lines":[{"sku":"A-1","price":9.5}],"gift":false,"note":null},'
    b'"attempt":-3,"tenant":"acme","urgent":true}',
)

FROM_KAFKA = {
    "smallrye-no-data": (SMALLRYE_NO_DATA, TEXT, None),
    "smallrye-structured": (SMALLRYE_STRUCTURED, JSON | EXTENSIONS, ORDER),
    "smallrye-structured-no-data": (SMALLRYE_STRUCTURED_NO_DATA, {}, None),
    "java-non-ascii": (JAVA_NON_ASCII, JSON | {"subject": WORDS, "greeting": WORDS}, {WORDS: WORDS}),
    "java-base64": (JAVA_JSON_IN_BASE64, {"datacontenttype": "application/vnd.acme.order+json"}, ORDER),
    "go-no-data": (GO_NO_DATA, {}, None),
    "go-structured": (GO_STRUCTURED, JSON | EXTENSIONS, ORDER),
}

SMALLRYE_MAP = (
    b"\x00Sw\xc1?\x08\xa1\x05orderT*\xa1\x05lines\xc0\x1e\x01\xc1\x1b\x04\xa1\x03sku\xa1\x03A-1"
    b"\xa1\x05price\x82@#\x00\x00\x00\x00\x00\x00\xa1\x04giftB\xa1\x04note@"
)
SMALLRYE_LIST = (
    b"\x00Sw\xc0$\x06T\x01\xa1\x03two\xc0\n\x01\x82@\x0c\x00\x00\x00\x00\x00\x00"
    b"\x81\x00\x00\x01\x00\x00\x00\x00\x00T\xf9q\x00\x00\x01,"
)


def smallrye_through_rabbitmq(body, content_type, **extensions):
    headers = {
        "cloudEvents:datacontenttype": content_type,
        "cloudEvents:id": "1",
        "cloudEvents:source": "/shop",
        "cloudEvents:specversion": "1.0",
        "cloudEvents:time": "2026-03-01T12:00:00Z",
        "cloudEvents:type": "com.acme.order.placed",
    } | {f"cloudEvents:{name}": value for name, value in extensions.items()}
    return wire.decode(Message(sorted(headers.items()), unwrap_amqp_1_0(body), content_type))


@pytest.mark.parametrize("name", FROM_KAFKA)
def test_a_peers_kafka_record_is_read(name):
    message, attributes, data = FROM_KAFKA[name]
    event = wire.decode(message)
    assert (event.get_attributes(), event.data) == (COMMON | attributes, data)


def test_on_kafka_an_event_with_no_data_has_its_media_type_where_smallrye_looks():
    message = wire.encode(Event(COMMON | TEXT))
    assert set(message.headers) == set(SMALLRYE_NO_DATA.headers) - {("ce_datacontenttype", b"text/plain")}
    assert message.body is None


def test_smallryes_map_and_native_extensions_are_read_through_rabbitmq():
    event = smallrye_through_rabbitmq(
        SMALLRYE_MAP, "application/json", attempt=-3, tenant="acme", urgent=True
    )
    assert (event.get_attributes(), event.data) == (COMMON | JSON | EXTENSIONS, ORDER)


@pytest.mark.parametrize(
    ("body", "content_type", "data"),
    [
        (SMALLRYE_LIST, "application/json", [1, "two", [3.5], 2**40, -7, 300]),
        (b"\x00SwT*", "application/json", 42),
        (b'\x00Sw\xa1\x0c{"order":42}', "application/json", {"order": 42}),
        (b"\x00Sw@", "text/plain", None),
    ],
    ids=["list", "number", "string", "null"],
)
def test_smallryes_other_values_are_read_through_rabbitmq(body, content_type, data):
    assert smallrye_through_rabbitmq(body, content_type).data == data


# The rest are not captured: they are the encodings that AMQP 1.0 allows beside the ones above.


@pytest.mark.parametrize(
    ("encoded", "data"),
    [
        (b"\x56\x01", True),
        (b"\x45", []),
        (b"\x44", 0),
        (b"\x50\xff", 255),
        (b"\x61\xff\xfe", -2),
        (b"\x72\x3f\xc0\x00\x00", 1.5),
        (b"\x83\x00\x00\x00\x00\x00\x00\x03\xe8", "1970-01-01T00:00:01Z"),
        (b"\x98" + UUID(int=7).bytes, str(UUID(int=7))),
        (b"\xc0\x0d\x03\x73\x00\x00\x00\xe9\xa3\x01s\xa0\x02\xff\x00", ["é", "s", "/wA="]),
        (b"\xd1\x00\x00\x00\x08\x00\x00\x00\x02\xa1\x01a\x41", {"a": True}),
        (b"\xe0\x04\x02\x54\x01\xff", [1, -1]),
    ],
)
def test_other_amqp_types_become_json(encoded, data):
    assert json.loads(unwrap_amqp_1_0(VALUE_SECTION + encoded)) == data


def test_data_sections_are_joined():
    assert unwrap_amqp_1_0(b"\x00Su\xa0\x01a\x00Su\xb0\x00\x00\x00\x01b") == b"ab"


@pytest.mark.parametrize(
    "encoded",
    [
        pytest.param(SMALLRYE_MAP[3:-1], id="cut-short"),
        pytest.param(b"\x74\x22\x50\x00\x01", id="decimal"),
        pytest.param(b"\x72\x7f\xc0\x00\x00", id="nan"),
        pytest.param(b"\xc1\x03\x02\x45\x40", id="list-as-key"),
        pytest.param(b"\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40", id="billions-of-nulls"),
        pytest.param(b"\xc0\xff\x01" * 5000 + b"\x40", id="too-deep"),
    ],
)
def test_what_json_cannot_hold_stays_encoded(encoded):
    assert unwrap_amqp_1_0(VALUE_SECTION + encoded) == VALUE_SECTION + encoded


@given(st.binary())
def test_no_body_makes_unwrapping_raise(encoded):
    assert isinstance(unwrap_amqp_1_0(VALUE_SECTION + encoded), bytes | None)
