import json
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbridge import Event, InvalidEvent, wire
from flowbridge.cache import BoundedCache
from flowbridge.event.attributes import STANDARD, canonical
from flowbridge.wire import Message, decode, encode

# The expected values are model-labelled.
CASES = json.loads((Path(__file__).parent / "wire-cases.json").read_text())
REQUIRED = {"specversion": "1.0", "id": "1", "source": "/s", "type": "t"}


def raw(value, as_bytes=True):
    if isinstance(value, dict):
        return b64decode(value["base64"]) if "base64" in value else datetime.fromisoformat(value["timestamp"])
    return value.encode() if isinstance(value, str) and as_bytes else value


def binary(body=None, content_type=None, **attributes):
    headers = [(f"ce_{name}", value) for name, value in (REQUIRED | attributes).items()]
    return Message(headers=headers, body=body, content_type=content_type)


def structured(members="", **attributes):
    body = json.dumps(REQUIRED | attributes)[:-1] + members + "}"
    return Message(body=body.encode(), content_type="application/cloudevents+json")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_what_real_producers_send(case):
    headers = [(name, raw(value, case["transport"] == "kafka")) for name, value in case["headers"]]
    message = Message(
        headers=headers, body=raw(case["body"]), content_type=case["content_type"], key=raw(case["key"])
    )
    expect = case["expect"]
    if "reject" in expect:
        with pytest.raises(InvalidEvent, match=expect["reject"]):
            decode(message)
        return
    event = decode(message)
    attributes = dict(expect["attributes"])
    if "time" in attributes:
        attributes["time"] = datetime.fromisoformat(attributes["time"])
    assert event.get_attributes() == attributes
    assert (event.body is None) == ("no_data" in expect)
    assert event.data == (
        b64decode(expect["base64"]) if "base64" in expect else expect.get("json", expect.get("text"))
    )


text = st.text(min_size=1)
zones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes))) | st.just(UTC)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
extensions = st.dictionaries(
    st.from_regex(r"[a-z0-9]{1,30}", fullmatch=True).filter(lambda name: name not in {*STANDARD, "data"}),
    st.text() | st.booleans() | st.integers() | st.binary() | st.datetimes(timezones=zones),
    max_size=4,
)
payloads = st.one_of(
    st.tuples(st.sampled_from(["application/json", "application/x+json; charset=utf-16"]), json_values),
    st.tuples(
        st.sampled_from([None, "text/plain", "Text/CSV; charset=UTF-16", "application/xml"]), st.text()
    ),
    st.tuples(st.sampled_from([None, "application/protobuf"]), st.binary()),
    st.tuples(
        st.sampled_from([None, "application/cloudevents+json"]), st.dictionaries(st.text(), json_values)
    ),
)
standard = st.fixed_dictionaries(
    {"id": text, "source": text, "type": text, "time": st.datetimes(timezones=zones)},
    optional={"subject": text, "dataschema": text, "specversion": st.just("0.3")},
)


@pytest.mark.parametrize("mode", ["binary", "structured"])
@pytest.mark.parametrize("binding", [wire.KAFKA, wire.AMQP], ids=["kafka", "amqp"])
@given(standard=standard, extensions=extensions, payload=payloads)
def test_encode_then_decode_keeps_everything(mode, binding, standard, extensions, payload):
    content_type, data = payload
    sent = Event({**standard, **extensions, "datacontenttype": content_type}, data)
    message = encode(sent, mode, binding)
    if binding is wire.AMQP:
        message.body = message.body or b""
    received = decode(message)
    assert received.get_attributes() == {
        name: value if name == "time" else canonical(name, value)
        for name, value in sent.get_attributes().items()
    }
    assert received.time.utcoffset() == sent.time.utcoffset()
    assert received.data == data
    assert received.body == sent.body


names = st.sampled_from([*STANDARD, "x", "data", "data_base64", "datacontentencoding", "content-type"])
content_types = st.sampled_from(
    [None, "", "text/plain", "application/json", "application/cloudevents+json", "application/octet-stream"]
).flatmap(
    lambda essence: st.sampled_from(
        [
            essence,
            *(f"{essence}; charset={name}" for name in ("utf-16", "ascii", "base64", "rot13", "mbcs", "?")),
        ]
    )
)
anything = (
    st.binary() | json_values | st.floats() | st.datetimes() | content_types | st.sampled_from(["1.0", "0.3"])
)
envelopes = st.dictionaries(names, json_values | content_types | st.just("0.3"), max_size=4).map(
    lambda members: json.dumps(REQUIRED | members).encode()
)


@given(
    valid=st.booleans(),
    headers=st.lists(st.tuples(st.text() | names | names.map("ce_{}".format), anything), max_size=4),
    body=st.none() | st.binary() | envelopes,
    content_type=content_types | st.text(),
)
@pytest.mark.parametrize("mode", ["binary", "structured"])
def test_any_bytes_give_an_event_or_invalid_event(mode, valid, headers, body, content_type):
    message = Message([*(binary().headers if valid else ()), *headers], body, content_type)
    with suppress(InvalidEvent):
        event = decode(message)
        assert decode(encode(event, mode)).id == event.id
        event.get_data()


def test_kafka_and_amqp_spelling():
    moment = datetime(2026, 3, 4, 5, 6, 7, 250000, UTC)
    event = Event(REQUIRED, {"a": [1]}, time=moment, urgent=True, seal=b"\xff", note="50% é")
    spelt = REQUIRED | {
        "time": "2026-03-04T05:06:07.250000Z",
        "urgent": "true",
        "seal": "/w==",
        "note": "50% é",
    }
    assert dict(encode(event).headers) == {
        "content-type": b"application/json",
        **{f"ce_{name}": value.encode() for name, value in spelt.items()},
    }
    message = encode(event, binding=wire.AMQP)
    assert dict(message.headers) == {f"cloudEvents:{name}": value for name, value in spelt.items()}
    assert (message.content_type, message.body) == ("application/json", b'{"a":[1]}')


@pytest.mark.parametrize(
    ("attributes", "key"),
    [
        ({"partitionkey": "p", "flowinstanceid": "i", "subject": "s"}, b"p"),
        ({"flowinstanceid": "i", "subject": "s"}, b"i"),
        ({"subject": "s"}, b"s"),
        ({"partitionkey": 0, "subject": "s"}, b"0"),
        ({}, None),
    ],
)
def test_the_key(attributes, key):
    assert encode(Event(REQUIRED, **attributes)).key == key


@pytest.mark.parametrize("mode", ["binary", "structured"])
def test_a_received_event_keeps_its_bytes(mode):
    body = b'{ "total": 1.10, "big": 0.12345678901234567890123 }'
    for message in (binary(body, "application/json"), structured(f', "data": {body.decode()}')):
        event = decode(message)
        assert event.data["total"] == 1.1
        assert decode(encode(event, mode)).body == body


def test_changed_data_is_published_as_changed():
    event = decode(binary(b'{"paid": 1}', "application/json"))
    event.data["paid"] = True
    assert encode(event).body == b'{"paid":true}'


def test_bytes_that_only_claim_to_be_json_cannot_break_out_of_the_envelope():
    event = Event(REQUIRED, b'1, "type": "forged"', datacontenttype="application/json")
    received = decode(encode(event, "structured"))
    assert (received.type, received.body) == ("t", event.body)


def test_the_last_of_repeated_headers_counts():
    message = binary(subject="old")
    message.headers += [("CE_ID", b"2"), ("ce_subject", None), ("foreign", b"\xff")]
    assert decode(message).get_attributes() == REQUIRED | {"id": "2"}


@pytest.mark.parametrize(
    ("message", "data"),
    [
        (binary("é".encode("latin-1"), 'TEXT/Plain; Charset="ISO-8859-1"'), "é"),
        (binary(b'\xef\xbb\xbf{"a": 1}', "application/json"), {"a": 1}),
        (binary(b'{"a": 1}'), {"a": 1}),
        (binary(b"{no"), b"{no"),
        (binary(b"", "application/json"), None),
        (structured(', "data": "hi"'), "hi"),
        (structured(', "data": "AP8="', specversion="0.3", datacontentencoding="base64"), b"\x00\xff"),
    ],
)
def test_data_follows_its_media_type(message, data):
    assert decode(message).data == data
    assert decode(encode(decode(message))).data == data


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (binary(id=b"\xff"), "'id'"),
        (binary(source=""), "'source'"),
        (binary(time="20260304T050607Z"), "'time'"),
        (binary(time="2026-13-04T05:06:07Z"), "'time'"),
        (binary(**{"no-dash": "x"}), "'no-dash'"),
        (binary(**{f"x{n}": "" for n in range(1000)}), "limit is 1000"),
        (structured(**{f"x{n}": "" for n in range(1000)}), "limit is 1000"),
        (structured(id=7), "'id'"),
        (structured(data_base64="!"), "data_base64"),
        (structured(', "data": ' + "[" * 100_000 + "]" * 100_000), "200 levels"),
        (binary(b"[" * 202 + b"]" * 202, "application/json"), "200 levels"),
        (binary(b"NaN", "application/json"), "JSON"),
        (binary(b"x", "text/plain; charset=klingon"), "charset"),
        (Message(body=b"", content_type="application/cloudevents+avro"), "avro"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(message, cause):
    with pytest.raises(InvalidEvent, match=cause):
        decode(message).get_data()


def test_a_producers_text_is_escaped_and_cut_short_in_errors():
    with pytest.raises(InvalidEvent) as raised:
        decode(binary(time="\x1b[2J" + "9" * 10_000))
    assert "\x1b" not in str(raised.value)
    assert len(str(raised.value)) < 300


def test_caches_do_not_grow_with_what_producers_send():
    cache = BoundedCache(str.upper)
    assert [cache[f"k{n}"] for n in range(10_000)][-1] == "K9999"
    assert cache["x" * 1000] == "X" * 1000
    assert len(cache) <= 4096
    assert "x" * 1000 not in cache
