"""Reads events from JSON Lines, a JSON array, or JSON objects one after another."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Any
from uuid import uuid4

from flowbridge import wire
from flowbridge.errors import InvalidEvent
from flowbridge.event import Event

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark in the middle
# Numbers stay text: only the extent of each value matters here.
_value_at = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


Entry = tuple[int, Event | InvalidEvent]


def name_of(file: IO[bytes]) -> str:
    return "standard input" if file.name == "<stdin>" else str(file.name)


def read_events(file: IO[bytes]) -> Iterator[Entry]:
    """Each event with its line, or what is wrong with it. It ends where the JSON breaks."""
    text, line, counted = _read_text(file), 1, 0
    at, in_array = _skip_space(text, 0), False
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] in ("]," if in_array else "["):
            at, in_array = _skip_space(text, at + 1), text[at] != "]"
            continue
        try:
            event, end = _event_at(text, at, in_array)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            cause = f"{error.msg.removesuffix(' at')} at {where}"
            yield line, InvalidEvent(f"this is not JSON ({cause}), and the rest was not read")
            return
        except RecursionError:
            yield line, InvalidEvent("the JSON nests deeper than 200 levels")
            return
        yield line, event
        at = _skip_space(text, end)
    if in_array:
        yield line, InvalidEvent("the file ends before its array does: was it cut short?")


def _read_text(file: IO[bytes]) -> str:
    content = file.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidEvent(
            f"{name_of(file)}, line {line}: this is not UTF-8: save the file as UTF-8"
        ) from None


def _skip_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _event_at(text: str, at: int, in_array: bool) -> tuple[Event | InvalidEvent, int]:
    # Most files have a whole event on each line, and then it need not be parsed to find its end.
    if not in_array and text[at - 1 : at] in ("", "\n") and (end := text.find("\n", at)) > 0:
        try:
            return wire.from_json(text[at:end]), end
        except InvalidEvent:
            pass
    members, end = _value_at(text, at)
    return _event(text[at:end], members), end


def _event(document: str, members: Any) -> Event | InvalidEvent:
    if not isinstance(members, dict) or not members:
        return InvalidEvent("an event is a JSON object with at least 'type' and 'source'")
    if "id" not in members or "specversion" not in members:  # as in a file that was written by hand
        defaults = {"specversion": "1.0", "id": str(uuid4()), "time": datetime.now(UTC).isoformat()}
        document = json.dumps(defaults)[:-1] + "," + document[1:]  # of two members, the later counts
    try:
        return wire.from_json(document)
    except InvalidEvent as error:
        return error
