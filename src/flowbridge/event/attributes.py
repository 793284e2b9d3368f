"""The CloudEvents rules for attribute names and values."""

import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from reprlib import Repr
from uuid import UUID

import msgspec

from flowbridge.errors import InvalidEvent

REQUIRED = ("specversion", "id", "source", "type")
OPTIONAL = ("time", "datacontenttype", "dataschema", "subject")
STANDARD = frozenset(REQUIRED + OPTIONAL)
SPEC_VERSIONS = ("1.0", "0.3")

# AMQP cuts header names at 128 bytes, and the prefix needs room too.
_NAME = re.compile(r"[a-z0-9]{1,100}")
_RFC_3339 = re.compile(
    r"\d\d\d\d-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(?:\.\d++)?+(?:[Zz]|[+-]\d\d:[0-5]\d)", re.ASCII
)

_short = Repr()
_short.maxstring = _short.maxother = 120
quote = _short.repr
"""A producer's text, made safe for a log line: escaped and cut short."""


def is_name(name: object) -> bool:
    return isinstance(name, str) and name != "data" and _NAME.fullmatch(name) is not None


def check_name(name: str) -> str:
    if name not in STANDARD and not is_name(name):
        raise InvalidEvent(
            f"{quote(name)} cannot name an attribute: "
            "use 1 to 100 lower-case ASCII letters and digits, other than 'data'"
        )
    return name


def check_required(attributes: Mapping[str, object]) -> None:
    get = attributes.get
    if get("id") and get("source") and get("type") and get("specversion") in SPEC_VERSIONS:
        return
    if missing := [name for name in REQUIRED if not get(name)]:
        raise InvalidEvent(f"the required attribute {missing[0]!r} is missing or empty")
    raise InvalidEvent(f"'specversion' is {quote(attributes['specversion'])}, not '1.0' or '0.3'")


def check_value(name: str, value: object) -> object:
    """The value as an event holds it: `time` as a datetime, the other standard ones as text."""
    if name == "time":
        moment = parse_time(value) if isinstance(value, str) else value
        if not isinstance(moment, datetime) or moment.utcoffset() is None:
            raise InvalidEvent(f"'time' must be a datetime with a time zone, not {quote(value)}")
        return moment
    if type(value) is str and value:
        return value
    text = canonical(name, value)
    if name not in STANDARD:
        return value
    if not text or not isinstance(value, str | UUID):
        raise InvalidEvent(f"{name!r} must be a string that is not empty, not {quote(value)}")
    return text


def canonical(name: str, value: object) -> str:
    """The string that stands for an attribute's value on the wire."""
    if isinstance(value, datetime):
        return _format_time(name, value)
    if isinstance(value, str):
        return str.__str__(value)  # the value of an enum member, not its name
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    raise InvalidEvent(
        f"the attribute {name!r} cannot be a {type(value).__name__}: "
        "use a string, integer, boolean, datetime, UUID or bytes, or move it into the data"
    )


def parse_time(text: str) -> datetime:
    if _RFC_3339.fullmatch(text):  # fromisoformat alone takes far more than RFC 3339
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            with suppress(ValueError):  # it takes neither a lower-case z nor a leap second
                return datetime.fromisoformat(text[:17] + text[17:19].replace("60", "59") + text[19:].upper())
    raise InvalidEvent(f"'time' is {quote(text)}, not an RFC 3339 timestamp with an offset")


def _format_time(name: str, moment: datetime) -> str:
    if moment.tzinfo is UTC and type(moment) is datetime:
        return str(msgspec.to_builtins(moment))
    offset = moment.utcoffset()
    if offset is None:
        raise InvalidEvent(f"the attribute {name!r} is a datetime without a time zone")
    if offset.total_seconds() % 60:  # RFC 3339 offsets have no seconds
        moment = moment.astimezone(UTC)
    return moment.isoformat().replace("+00:00", "Z")
