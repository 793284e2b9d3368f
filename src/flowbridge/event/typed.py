"""Reads a payload as the type that its handler asks for."""

from codecs import BOM_UTF8
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowbridge.errors import InvalidEvent
from flowbridge.event import payload, protobuf
from flowbridge.event.attributes import quote

Reader = Callable[[bytes | None], Any]
"""Gives the data in a body."""

_MAX_PROBLEMS = 5


@lru_cache(maxsize=1024)
def validator_for(kind: Any) -> Any:
    """None for a Protobuf class, which validates itself."""
    return None if protobuf.is_message_class(kind) else TypeAdapter(kind).validator


def read(kind: Any, content_type: str | None, decode: Reader | None, body: bytes | None) -> Any:
    validator = validator_for(kind)
    if validator is None:
        return protobuf.load(kind, body or b"", payload.MEDIA_TYPES[content_type or protobuf.MEDIA_TYPE].kind)
    media = payload.MEDIA_TYPES[content_type or payload.JSON]
    try:
        if decode is not None or body is None:
            return validator.validate_python(decode(body) if decode else None)
        if media.kind == "json" and media.charset is None and kind is not bytes:
            return validator.validate_json(body.removeprefix(BOM_UTF8))
        return validator.validate_python(body if kind is bytes else payload.load(body, content_type))
    except ValidationError as error:
        name = kind.__name__ if isinstance(kind, type) else kind
        raise InvalidEvent(f"the data does not fit {name}: {_problems(error)}") from None


def _problems(error: ValidationError) -> str:
    """Fields are named and their values are not, as this text is logged."""
    problems = error.errors(include_input=False, include_url=False, include_context=False)
    named = [
        f"{quote('.'.join(map(str, each['loc'])))}: {each['msg']}" if each["loc"] else each["msg"]
        for each in problems[:_MAX_PROBLEMS]
    ]
    more = len(problems) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)
