"""The JSON event format, which structured mode carries."""

from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from typing import Any

import msgspec
from msgspec import Raw

from flowbridge.cache import BoundedCache
from flowbridge.errors import InvalidEvent, NotAnEvent
from flowbridge.event import UNREAD, Event, payload
from flowbridge.event.attributes import STANDARD, canonical, check_name, quote
from flowbridge.wire.message import MAX_HEADERS

CONTENT_TYPE = "application/cloudevents+json"

# Members stay raw so that the data keeps its exact bytes: 1.10 must not become 1.1.
_split = msgspec.json.Decoder(dict[str, Raw]).decode
_parse = msgspec.json.Decoder().decode
_NAMES = BoundedCache(lambda member: check_name(member.lower()))
_INT32 = range(-(2**31), 2**31)


def write(event: Event) -> bytes:
    members: dict[str, Any] = {}
    for name, value in event.get_attributes().items():
        if value is not None:
            native = type(value) in (str, bool) or (type(value) is int and value in _INT32)
            members[name] = value if native else canonical(name, value)
    body = event.body
    if body is not None:
        inline = _inline(event, body)
        if inline is not None:
            members["data"] = inline
        elif event.specversion == "0.3":
            members.update(datacontentencoding="base64", data=b64encode(body).decode())
        else:
            members["data_base64"] = b64encode(body).decode()
    return msgspec.json.encode(members)


def _inline(event: Event, body: bytes) -> Raw | str | None:
    """The data as a member of the envelope, or None if only Base64 can carry it."""
    media = payload.MEDIA_TYPES[event.content_type or payload.JSON]
    try:
        # Reading also proves that the bytes are JSON, and cannot break out of their member.
        data = event.data if event._reader is None else payload.load(body, event.content_type)
    except InvalidEvent:
        return None
    if isinstance(data, bytes) or (media.kind == "binary" and not isinstance(data, str)):
        return None
    if media.kind != "json":
        return str(data)
    return Raw(body.removeprefix(BOM_UTF8)) if media.charset is None else None


def read(document: bytes) -> tuple[dict[str, Any], bytes | None, Any, str | None]:
    """The attributes as text, the body, the data if known, and the content type that is implied."""
    try:
        members = _split(document.removeprefix(BOM_UTF8))
        if len(members) > MAX_HEADERS:
            raise InvalidEvent(f"the event has {len(members)} attributes; the limit is {MAX_HEADERS}")
        if "specversion" not in members:
            raise NotAnEvent("the JSON body has no 'specversion', so it is not a CloudEvent")
        inline, encoded = members.pop("data", None), members.pop("data_base64", None)
        attributes = _attributes(members)
        return attributes, *_data(attributes, inline, None if encoded is None else _parse(encoded))
    except (msgspec.MsgspecError, UnicodeError, LookupError) as error:
        raise InvalidEvent(f"the body is not a JSON event: {error}") from None
    except RecursionError:
        raise InvalidEvent("the JSON body nests deeper than 200 levels") from None


def _attributes(members: dict[str, Raw]) -> dict[str, Any]:
    attributes = {}
    for member, raw in members.items():
        value = _parse(raw)
        if value is None:
            continue
        name = _NAMES[member]
        if type(value) is not str:
            if name in STANDARD:
                raise InvalidEvent(f"{name!r} must be a JSON string, not {quote(value)}")
            value = bytes(raw).decode()
        attributes[name] = value
    return attributes


def _data(
    attributes: dict[str, Any], inline: Raw | None, encoded: Any
) -> tuple[bytes | None, Any, str | None]:
    body = None if inline is None else bytes(inline)
    if body and attributes.get("specversion") == "0.3" and "datacontentencoding" in attributes:
        del attributes["datacontentencoding"]  # Base64 is its only value
        encoded, body = _parse(body), None
    if encoded is not None:
        if body not in (None, b"null"):
            raise InvalidEvent("the event has both 'data' and 'data_base64'")
        try:
            return b64decode(encoded, validate=True), UNREAD, payload.BINARY
        except (ValueError, TypeError):
            raise InvalidEvent("'data_base64' is not Base64") from None
    if body is None:
        return None, None, None
    content_type = attributes.get("datacontenttype") or payload.JSON
    media = payload.MEDIA_TYPES[content_type]
    if media.kind == "json":
        return body if media.charset is None else body.decode().encode(media.codec), UNREAD, payload.JSON
    if body == b"null":
        return None, None, None
    if body.startswith(b'"'):
        text = _parse(body)
        return payload.dump(text, content_type), text, None
    return body, UNREAD, None
