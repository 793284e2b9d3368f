"""Protobuf payloads. The library is imported only once a user's message class has shown that it is there."""

import re
from typing import Any

from flowbridge.errors import InvalidEvent

MEDIA_TYPE = "application/protobuf"


def is_message_class(kind: object) -> bool:
    return hasattr(kind, "SerializeToString") and hasattr(kind, "DESCRIPTOR")


def dump(message: Any, form: str) -> bytes:
    from google.protobuf import json_format
    from google.protobuf.message import EncodeError

    try:
        if form == "json":
            return json_format.MessageToJson(message, indent=None).encode()
        return bytes(message.SerializeToString())
    except EncodeError as error:
        raise InvalidEvent(f"the data cannot be written as Protobuf: {error}") from None


def load(kind: Any, body: bytes, form: str) -> Any:
    from google.protobuf import json_format
    from google.protobuf.message import DecodeError

    try:
        if form == "json":
            return json_format.Parse(body.decode("utf-8-sig"), kind(), ignore_unknown_fields=True)
        return kind.FromString(_without_framing(body))
    except (DecodeError, json_format.ParseError, ValueError) as error:
        field = re.match(r"Failed to parse (\w+) field", str(error))  # the rest of the text may hold data
        raise InvalidEvent(
            f"the data does not fit {kind.__name__}" + (f": see {field[1]!r}" if field else "")
        ) from None


def _without_framing(body: bytes) -> bytes:
    """Confluent puts a zero, a schema id and a list of indexes in front. No message starts with a zero."""
    if not body.startswith(b"\0"):
        return body
    indexes = body[5:6]
    if not indexes or indexes[0] > 127 or indexes[0] % 2:
        raise ValueError("it is neither a message nor in the schema registry's framing")
    at, left = 6, indexes[0] // 2  # each is a zigzag varint
    while left and at < len(body):
        left -= body[at] < 128
        at += 1
    return body[at:]
