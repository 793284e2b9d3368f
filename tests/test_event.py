import pickle
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v03.event import CloudEvent as OldCloudEvent
from cloudevents.core.v1.event import CloudEvent

from flowbridge import Event, InvalidEvent, wire


def test_one_line_makes_a_whole_event():
    event = Event(type="order.placed", source="/shop", subject="o-1", tenant="acme", data={"total": 3})
    assert isinstance(event, CloudEvent)
    assert (event.type, event.source, event.subject, event.specversion) == (
        "order.placed",
        "/shop",
        "o-1",
        "1.0",
    )
    assert (event.datacontenttype, event.dataschema, event.body) == ("application/json", None, b'{"total":3}')
    assert event.extensions == {"tenant": "acme"}
    assert event.time.tzinfo is UTC
    assert str(UUID(event.id, version=4)) == event.id
    assert event.id != Event(type="t", source="/s").id


def test_the_sdks_bindings_take_a_received_event():
    sent = Event(type="t", source="/s", tenant="acme", data={"total": 3})
    received = wire.decode(wire.encode(sent))
    assert Event.of(http.from_binary_event(http.to_binary_event(received))).data == {"total": 3}
    assert (
        http.from_structured_event(http.to_structured_event(received)).get_attributes()
        == sent.get_attributes()
    )


@pytest.mark.parametrize("kind", [CloudEvent, OldCloudEvent])
def test_an_sdk_event_is_adopted_and_left_as_it_was(kind):
    original = kind({"type": "t", "source": "/s"}, [1, 2])
    event = Event.of(original)
    assert (event.id, event.specversion, event.body) == (
        original.get_id(),
        original.get_specversion(),
        b"[1,2]",
    )
    assert original.get_datacontenttype() is None


def test_replace_makes_a_copy():
    event = Event(type="t", source="/s", subject="a", data=1)
    copy = event.replace(subject=None, tenant="acme", data=2)
    assert (copy.id, copy.subject, copy.extensions, copy.data) == (event.id, None, {"tenant": "acme"}, 2)
    assert (event.subject, event.extensions, event.data) == ("a", {}, 1)


def test_an_event_that_was_never_read_survives_pickling():
    event = wire.decode(wire.encode(Event(type="t", source="/s", data={"a": 1})))
    assert pickle.loads(pickle.dumps(event)).data == {"a": 1}


def test_everyday_values_are_written_as_they_read():
    class Kind(str, Enum):  # noqa: UP042
        PLACED = "order.placed"

    @dataclass
    class Line:
        price: Decimal
        note: str

    event = Event(type=Kind.PLACED, source="/s", kind=Kind.PLACED, data=[Line(Decimal("1.10"), "NaN")])
    received = wire.decode(wire.encode(event))
    assert (received.type, received.get_extension("kind")) == ("order.placed", "order.placed")
    assert received.data == [{"price": "1.10", "note": "NaN"}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"type": None}, "'type'"),
        ({"source": ""}, "'source'"),
        ({"id": 7}, "'id'"),
        ({"time": datetime(2026, 1, 1)}, "time zone"),  # noqa: DTZ001
        ({"orderId": "x"}, "'orderId'"),
        ({"tags": ["a"]}, "'tags'"),
        ({"subject": "\ud800"}, "Unicode"),
        ({"data": {"total": float("nan")}}, "NaN"),
        ({"data": object()}, "object"),
        ({"data": {}, "datacontenttype": "application/xml"}, "datacontenttype"),
    ],
)
def test_an_invalid_event_names_its_fault(arguments, cause):
    with pytest.raises(InvalidEvent, match=cause):
        wire.encode(Event(**{"type": "t", "source": "/s"} | arguments))


def test_repr_shows_no_data():
    assert "4111" not in repr(Event(type="t", source="/s", id="1", data={"card": "4111"}))
