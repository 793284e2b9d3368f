"""Reads a payload as the type that its handler asks for."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from flowbridge.errors import InvalidEvent
from flowbridge.event import payload, protobuf
from flowbridge.event.attributes import quote

Reader = Callable[[bytes | None], Any]
"""Gives the data in a body."""

_MAX_PROBLEMS = 5
_FLOAT_DIGITS = 15
_LONG_FRACTION = re.compile(rb"(?<![\d.])(?=[\d.]{17})\d++\.")


@lru_cache(maxsize=1024)
def validator_for(kind: Any) -> Any:
    """None for a Protobuf class, which validates itself."""
    return None if protobuf.is_message_class(kind) else TypeAdapter(kind).validator


@lru_cache(maxsize=1024)
def _has_decimals(kind: Any) -> bool:
    return "'decimal'" in repr(TypeAdapter(kind).core_schema)


def _exactly(number: str) -> Decimal | float:
    return Decimal(number) if len(number) > _FLOAT_DIGITS + 1 else float(number)


def has_changed(data: Any, read_again: Callable[[], Any]) -> bool:
    received = read_again()
    if isinstance(data, BaseModel) and received != read_again():  # it has a default such as the time of day
        data, received = data.model_dump(exclude_unset=True), received.model_dump(exclude_unset=True)
    return bool(data != received or repr(data) != repr(received))  # also as text, since 1 == True == 1.0


def read(kind: Any, content_type: str | None, decode: Reader | None, body: bytes | None) -> Any:
    validator = validator_for(kind)
    if validator is None:
        return protobuf.load(kind, body or b"", payload.MEDIA_TYPES[content_type or protobuf.MEDIA_TYPE].kind)
    media = payload.MEDIA_TYPES[content_type or payload.JSON]
    try:
        if decode is not None or body is None:
            return validator.validate_python(decode(body) if decode else None)
        if media.kind == "json" and media.charset is None and kind is not bytes:
            if _has_decimals(kind) and _LONG_FRACTION.search(body):  # pydantic would take it through a float
                payload.load(body, payload.JSON)  # for its limits and its errors
                return validator.validate_python(json.loads(body, parse_float=_exactly), strict=False)
            return validator.validate_json(body.removeprefix(BOM_UTF8))
        return validator.validate_python(body if kind is bytes else payload.load(body, content_type))
    except ValidationError as error:
        name = kind.__name__ if isinstance(kind, type) else kind
        raise InvalidEvent(f"the data does not fit {name}: {_problems(error)}") from None


def _problems(error: ValidationError) -> str:
    """Fields are named and their values are not, as this text is logged."""
    problems = error.errors(include_input=False, include_url=False, include_context=False)
    named = []
    for each in problems[:_MAX_PROBLEMS]:
        text = "its tag is none of the union's" if each["type"] == "union_tag_invalid" else each["msg"]
        named.append(f"{quote('.'.join(map(str, each['loc'])))}: {text}" if each["loc"] else text)
    more = len(problems) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)
