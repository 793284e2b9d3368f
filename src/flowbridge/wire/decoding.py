"""Rebuilds an event from a message of any transport and any producer."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from flowbridge.cache import BoundedCache
from flowbridge.errors import InvalidEvent, NotAnEvent
from flowbridge.event import UNREAD, Event, payload
from flowbridge.event.attributes import (
    OPTIONAL,
    canonical,
    check_name,
    check_required,
    is_name,
    parse_time,
    quote,
)
from flowbridge.wire import envelope
from flowbridge.wire.message import MAX_HEADERS, Message

_PREFIX = re.compile(r"ce[-_]|cloudevents[:_]")
_CONTENT_TYPE = "content-type"
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _attribute_in(header: str) -> str | None:
    header = header.lower()
    if prefix := _PREFIX.match(header):
        return check_name(header[prefix.end() :])
    return header if header == _CONTENT_TYPE else None


_PREFIXED = BoundedCache(_attribute_in)
_UNPREFIXED = BoundedCache(lambda header: header.lower() if is_name(header.lower()) else None)


def decode(message: Message) -> Event:
    """The event in a message, or `InvalidEvent`. JSON and text data are parsed when first read."""
    if len(message.headers) > MAX_HEADERS:
        raise InvalidEvent(f"the message has {len(message.headers)} headers; the limit is {MAX_HEADERS}")
    attributes = _read_headers(message, _PREFIXED)
    content_type = attributes.pop(_CONTENT_TYPE, None)
    content_type = message.content_type or content_type
    body = message.body
    media = payload.MEDIA_TYPES[content_type] if content_type else None

    if media is not None and media.is_envelope:
        return _structured(body, media)
    if "specversion" not in attributes:
        if any(name.lower() == "specversion" for name, _ in message.headers):
            attributes = _read_headers(message, _UNPREFIXED, skip_unreadable=True)
        elif body and b'"specversion"' in body and _JSON_OBJECT.match(body):
            return _complete(*envelope.read(body))
        else:
            error = InvalidEvent if attributes else NotAnEvent
            raise error("no header or JSON body has a 'specversion', so this is not a CloudEvent")

    if media is not None:
        attributes["datacontenttype"] = content_type
    if not body and (media is None or media.kind == "json"):
        body = None  # AMQP has no null body, and JSON has no empty document
    return _complete(attributes, body, UNREAD, None)


def content_type_of(message: Message) -> str | None:
    return message.content_type or _read_headers(message, _PREFIXED).get(_CONTENT_TYPE)


def from_json(document: str | bytes) -> Event:
    """The event in a document of the JSON event format, or `InvalidEvent`."""
    return _complete(
        *envelope.read(document.encode(errors="surrogatepass") if isinstance(document, str) else document)
    )


def _read_headers(
    message: Message, names: BoundedCache[str | None], *, skip_unreadable: bool = False
) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for header, value in message.headers:
        name = names[header]
        if name is None:
            continue
        try:
            if type(value) is bytes:
                attributes[name] = value.decode()
            elif type(value) is str:
                attributes[name] = value
            elif value is None:
                attributes.pop(name, None)
            else:
                attributes[name] = _native_as_text(name, value)
        except (ValueError, OverflowError):
            if not skip_unreadable:
                raise InvalidEvent(f"the header for {name!r} is not UTF-8 text or a valid value") from None
    return attributes


def _native_as_text(name: str, value: object) -> str:
    if name == "time" and type(value) is int:
        value = _EPOCH + timedelta(milliseconds=value)
    elif isinstance(value, datetime) and value.tzinfo is None:
        value = value.replace(tzinfo=UTC)  # AMQP timestamps are UTC
    elif isinstance(value, float):
        return repr(value)
    return canonical(name, value)


def _structured(body: bytes | None, media: payload.MediaType) -> Event:
    if "-batch" in media.essence:
        raise InvalidEvent("the message is a batch of events; send each event as its own message")
    if media.kind != "json":
        raise InvalidEvent(f"the event format {quote(media.essence)} is not supported, only JSON is")
    document = body or b""
    if media.charset is not None:
        try:
            document = document.decode(media.codec).encode()
        except (UnicodeError, LookupError):
            raise InvalidEvent(f"the JSON body is not in the charset {quote(media.charset)}") from None
    return _complete(*envelope.read(document))


def _complete(attributes: dict[str, Any], body: bytes | None, data: Any, implied: str | None) -> Event:
    check_required(attributes)
    if "" in attributes.values():  # how some producers write "unset"
        attributes = {name: value for name, value in attributes.items() if value or name not in OPTIONAL}
    if "time" in attributes:
        attributes["time"] = parse_time(attributes["time"])
    return Event.assemble(attributes, body, data, implied)
