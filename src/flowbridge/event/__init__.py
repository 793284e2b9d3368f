"""The event that handlers receive and engines publish."""

import builtins
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, Self, overload

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.v1.event import CloudEvent
from typing_extensions import TypeVar

from flowbridge.errors import InvalidEvent
from flowbridge.event import payload, typed
from flowbridge.event.attributes import STANDARD, canonical, check_name, check_required, check_value, quote

T = TypeVar("T", default=Any, covariant=True)
U = TypeVar("U")

UNREAD: Any = ...
"""Stands for data that has not been parsed yet. Unlike a plain object, it survives pickling."""


class Event(CloudEvent, Generic[T]):
    """A CloudEvent with plain attributes, whose data is parsed when it is first read.

    Make one as `Event(type="com.acme.order.placed", source="/shop", data={"total": 12})`, or as the SDK
    does, from a dict of attributes and the data. `id`, `time` and `datacontenttype` have defaults.
    A handler that takes an `Event[Order]` gets its data as an `Order`.
    """

    _data: Any
    _body: bytes | None
    _implied_content_type: str | None = None
    _reader: typed.Reader | None = None
    """How the body becomes data, if its media type alone does not say."""

    def __init__(self, attributes: Mapping[str, Any] | None = None, data: Any = None, **more: Any) -> None:
        # The SDK's constructor is passed over: it refuses version 0.3, and lets any value through.
        checked = {"specversion": "1.0", **_checked({**attributes, **more} if attributes else more)}
        if "id" not in checked:
            checked["id"] = _new_id()
        if "time" not in checked:
            checked["time"] = datetime.now(UTC)
        check_required(checked)
        self._attributes = checked
        self._hold(data)

    @classmethod
    def of(cls, event: BaseCloudEvent) -> "Event":
        """Any event of the SDK as an `Event`, with the same attributes and data."""
        if type(event) is CloudEvent:  # checked when it was made
            adopted = cls.assemble(dict(event.get_attributes()), None)
            adopted._hold(event.get_data())
            return adopted
        if isinstance(event, Event):
            return event
        if not hasattr(event, "get_attributes"):
            raise InvalidEvent(f"a {type(event).__name__} is not an event: make one with flowbridge.Event()")
        return cls(event.get_attributes(), event.get_data())

    @classmethod
    def assemble(
        cls,
        attributes: dict[str, Any],
        body: bytes | None,
        data: Any = UNREAD,
        implied_content_type: str | None = None,
    ) -> Self:
        """For decoders: an event from parts that are already checked. Nothing is added."""
        event = object.__new__(cls)
        event._attributes = attributes
        event._body = body
        event._data = data
        event._implied_content_type = implied_content_type
        return event

    def replace(self, **changes: Any) -> Self:
        """A copy with other attributes or other `data`. `None` removes an optional attribute."""
        data = changes.pop("data", UNREAD)
        attributes = self._attributes | _checked(changes)
        for name, value in changes.items():
            if value is None:
                attributes.pop(name, None)
        check_required(attributes)
        copy = self.assemble(attributes, self._body, self._data, self._implied_content_type)
        if data is not UNREAD:
            copy._hold(data)
        elif self._reader is not None:
            copy._reader = self._reader
        return copy

    @overload
    def as_type(self, kind: "builtins.type[U]") -> "Event[U]": ...
    @overload
    def as_type(self, kind: Any) -> "Event": ...
    def as_type(self, kind: Any) -> "Event":
        """The same event with its data as a model, or any type that pydantic validates, or `InvalidEvent`."""
        if kind is Any:
            return self
        reader = partial(typed.read, kind, self.content_type, self._reader)
        body = self._body if self._data is UNREAD else self.body
        event = self.read_with(reader, body)
        event._data = reader(body)
        return event

    def read_with(self, reader: typed.Reader, body: bytes | None) -> "Event":
        """For codecs: the same event with this body, whose data the reader gives."""
        event = Event.assemble(self._attributes, body, UNREAD, self._implied_content_type)
        event._reader = reader
        return event

    def _hold(self, data: Any) -> None:
        if data is not None and "datacontenttype" not in self._attributes:
            self._attributes["datacontenttype"] = payload.content_type_for(data)
        if isinstance(data, (bytes, bytearray, memoryview)):
            self._body, self._data = bytes(data), UNREAD
        else:
            self._body, self._data = None, data

    @property
    def data(self) -> T:
        """A JSON value for a JSON media type, `str` for text, `bytes` otherwise, `None` for no data."""
        if self._data is UNREAD:
            self._data = self._read()
        return self._data  # type: ignore[no-any-return]

    def _read(self) -> Any:
        if self._reader is not None:
            return self._reader(self._body)
        return None if self._body is None else payload.load(self._body, self.content_type)

    def get_data(self) -> Any:
        return self.data

    @property
    def body(self) -> bytes | None:
        """The payload's bytes, or `None` for no data. Received bytes are kept unless `data` was changed."""
        data = self._data
        if self._body is None:
            return None if data is None or data is UNREAD else payload.dump(data, self.content_type)
        may_change = isinstance(data, (dict, list)) or (self._reader is not None and data is not UNREAD)
        if may_change and typed.has_changed(data, self._read):
            return payload.dump(data, self.content_type)
        return self._body

    @property
    def content_type(self) -> str | None:
        """`datacontenttype`, or what a structured message implied by leaving it out."""
        return self._attributes.get("datacontenttype") or self._implied_content_type

    @property
    def extensions(self) -> dict[str, Any]:
        """The attributes that are not standard. On a received event their values are strings."""
        return {name: value for name, value in self._attributes.items() if name not in STANDARD}

    @property
    def id(self) -> str:
        return self.get_id()

    @property
    def source(self) -> str:
        return self.get_source()

    @property
    def type(self) -> str:
        return self.get_type()

    @property
    def specversion(self) -> str:
        return self.get_specversion()

    @property
    def time(self) -> datetime | None:
        return self.get_time()

    @property
    def subject(self) -> str | None:
        return self.get_subject()

    @property
    def datacontenttype(self) -> str | None:
        return self.get_datacontenttype()

    @property
    def dataschema(self) -> str | None:
        return self.get_dataschema()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Event):
            return NotImplemented
        return _as_text(self._attributes) == _as_text(other._attributes) and self.body == other.body

    def __hash__(self) -> int:
        return hash((self.source, self.id))

    def __repr__(self) -> str:
        return f"Event(type={quote(self.type)}, source={quote(self.source)}, id={quote(self.id)})"


def _new_id() -> str:
    """A random UUID, in a third of the time that the uuid module takes."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def _checked(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        check_name(name): check_value(name, value) for name, value in attributes.items() if value is not None
    }


def _as_text(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {name: canonical(name, value) for name, value in attributes.items() if value is not None}
