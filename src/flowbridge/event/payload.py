"""Turns data into bytes and back, as its media type says."""

import re
from codecs import BOM_UTF8
from encodings.aliases import aliases
from typing import Any, Literal

from msgspec import Struct
from pydantic import Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import from_json, to_json

from flowbridge.cache import BoundedCache
from flowbridge.errors import InvalidEvent
from flowbridge.event import protobuf
from flowbridge.event.attributes import quote

JSON = "application/json"
TEXT = "text/plain"
BINARY = "application/octet-stream"

_MASK = b'"**********"'
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^";\s]+)')
# Python remembers every codec name that it is asked for, so it is only asked for real ones.
_CODECS = {name.replace("_", ""): codec for alias, codec in aliases.items() for name in (alias, codec)}


class MediaType(Struct, frozen=True):
    essence: str
    kind: Literal["json", "text", "binary"]
    charset: str | None  # None for UTF-8
    is_envelope: bool

    @property
    def codec(self) -> str:
        if self.charset is None:
            return "utf-8"
        if self.charset not in _CODECS:
            raise InvalidEvent(f"'datacontenttype' names the unknown charset {quote(self.charset)}")
        return _CODECS[self.charset]


def _parse_media_type(content_type: str) -> MediaType:
    content_type = content_type.lower()
    essence = content_type.partition(";")[0].strip()
    named = _CHARSET.search(content_type)
    charset = re.sub("[-_]", "", named[1]) if named else None
    if charset == "utf8":
        charset = None
    kind: Literal["json", "text", "binary"] = "binary"
    if essence.endswith(("/json", "+json")):
        kind = "json"
    elif essence.startswith("text/") or essence.endswith(("/xml", "+xml")):
        kind = "text"
    return MediaType(essence, kind, charset, essence.startswith("application/cloudevents"))


MEDIA_TYPES = BoundedCache(_parse_media_type)


def content_type_for(data: object) -> str:
    """The label for data that was given none."""
    if type(data) is dict:
        return JSON
    if isinstance(data, str):
        return TEXT
    if protobuf.is_message_class(type(data)):
        return protobuf.MEDIA_TYPE
    return BINARY if isinstance(data, bytes | bytearray | memoryview) else JSON


def load(body: bytes, content_type: str | None) -> Any:
    if content_type is None:
        return _load_unlabelled(body)
    media = MEDIA_TYPES[content_type]
    if media.kind == "binary":
        return body
    try:
        if media.kind == "text":
            return body.decode(media.codec)
        document = body.removeprefix(BOM_UTF8) if media.charset is None else body.decode(media.codec)
        return from_json(document, allow_inf_nan=False, cache_strings="keys")
    except (ValueError, LookupError, TypeError) as error:
        cause = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
        form = "JSON" if media.kind == "json" else "text"
        raise InvalidEvent(f"the data is not the {form} that {quote(content_type)} says: {cause}") from None


def _load_unlabelled(body: bytes) -> Any:
    # The Python SDK sends a dict as JSON with no content type, unless it is told one.
    if body.startswith((b"{", b"[")):
        try:
            return load(body, JSON)
        except InvalidEvent:
            pass
    return body


def dump(data: object, content_type: str | None) -> bytes:
    media = MEDIA_TYPES[content_type or JSON]
    if type(data) is not dict and protobuf.is_message_class(type(data)):
        return protobuf.dump(data, media.kind)
    try:
        if media.kind == "json":
            body = to_json(data, by_alias=True)
            if body.find(b"NaN") >= 0 or body.find(b"Infinity") >= 0:
                _refuse_non_finite_numbers(body)
            if b"*" in body and _MASK in body and _holds_secret(TypeAdapter(Any).dump_python(data)):
                raise ValueError(
                    "a pydantic secret would be sent as asterisks: give its value, or leave it out"
                )
            return body if media.charset is None else body.decode().encode(media.codec)
        if isinstance(data, str):
            return data.encode(media.codec)
    except (ValueError, LookupError) as error:
        raise InvalidEvent(f"the data cannot be written as {quote(media.essence)}: {error}") from None
    raise InvalidEvent(
        f"the data is a {type(data).__name__}, but 'datacontenttype' is {quote(content_type)}: "
        "give bytes or a string, use a JSON media type, or add a codec for this one"
    )


def _refuse_non_finite_numbers(body: bytes) -> None:
    try:
        from_json(body, allow_inf_nan=False)  # the words may only have been inside strings
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity") from None


def _holds_secret(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_secret, value))
    return isinstance(value, Secret | SecretStr | SecretBytes)
