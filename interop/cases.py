"""The events that go each way, described as interop/peers.py says."""

import json
from base64 import b64decode, b64encode
from uuid import uuid4

from flowbridge import Event
from flowbridge.event.attributes import canonical, parse_time

ORDER = {"order": 42, "lines": [{"sku": "A-1", "price": 9.5}], "gift": False, "note": None}
WORDS = "Grüße, 世界 🌍"


def case(datacontenttype=None, attributes=None, **data):
    required = {"specversion": "1.0", "source": "/shop", "type": "com.acme.order.placed"}
    labelled = {"datacontenttype": datacontenttype} if datacontenttype else {}
    return {"attributes": required | {"time": "2026-03-01T12:00:00Z"} | labelled | (attributes or {}), **data}


CASES = {
    "object": case("application/json", json=ORDER),
    "array": case("application/json", json=[1, "two", [3.5], 2**40, -7, 300]),
    "number": case("application/json", json=42),
    "serialised-json": case("application/json", text='{"order":42}'),
    "json-with-charset": case("application/json; charset=utf-8", json=ORDER),
    "vendor-json": case("application/vnd.acme.order+json", json=ORDER),
    "text": case("text/plain", text='a "quoted"\nline'),
    "long-text": case("text/plain", text=WORDS * 2000),
    "xml": case("application/xml", text="<order id='42'/>"),
    "bytes": case("application/octet-stream", base64=b64encode(bytes(range(256))).decode()),
    "no-data": case(),
    "no-data-with-media-type": case("text/plain"),
    "extensions": case("text/plain", {"tenant": "acme", "urgent": True, "attempt": -3}, text="paid"),
    "optional-attributes": case(
        "text/plain",
        {
            "subject": "orders/42",
            "dataschema": "urn:acme:order:1",
            "time": "2026-03-01T13:00:00.123456+01:00",
        },
        text="paid",
    ),
    "non-ascii": case("text/plain", {"subject": WORDS, "greeting": WORDS}, text=WORDS),
    "non-ascii-json": case("application/json", json={WORDS: WORDS}),
    "long-attributes": case("text/plain", {"subject": WORDS * 30, "baggage": "k=v," * 200}, text="paid"),
}


def described(name, **attributes):
    """A case with an id of its own, so that no test passes on another's event."""
    return CASES[name] | {"attributes": CASES[name]["attributes"] | {"id": uuid4().hex} | attributes}


def event_of(description):
    data = description["json"] if "json" in description else _body_of(description)
    return Event(description["attributes"], data)


def meaning_of_event(event):
    return _meaning(event.get_attributes(), event.body)


def meaning_of(description):
    """The attributes and `data` in one dict, without what may differ, such as the spacing of JSON."""
    return _meaning(description["attributes"], _body_of(description))


def _meaning(attributes, body):
    meaning = {name: canonical(name, value) for name, value in attributes.items()}
    is_json = body and "json" in meaning.get("datacontenttype", "")
    return meaning | {"time": parse_time(meaning["time"]), "data": json.loads(body) if is_json else body}


def _body_of(description):
    if "json" in description:
        return json.dumps(description["json"]).encode()
    if "text" in description:
        return description["text"].encode()
    return b64decode(description["base64"]) if "base64" in description else None
