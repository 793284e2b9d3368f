"""Reads the body of an AMQP 1.0 message, which a Java producer may fill with a map, a list or a number."""

import json
import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from flowbridge.event.attributes import canonical

_AMQP_VALUE = b"\x00\x53\x77"
_DATA = b"\x00\x53\x75"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def unwrap_amqp_1_0(body: bytes) -> bytes | None:
    """The payload in some encoded sections. One that is not text, bytes or like JSON stays encoded."""
    try:
        match _Reader(body).sections():
            case [None]:
                return None
            case [str(text)]:
                return text.encode()
            case [value] if type(value) is not bytes:
                return _to_json(value).encode()
            case parts:
                return b"".join(parts)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return body


# Unlike msgspec, which would write null, this refuses NaN.
_to_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=partial(canonical, "data")
).encode

_signed = partial(int.from_bytes, signed=True)
_SCALARS: dict[int, Callable[[bytes], Any]] = {
    0x40: lambda _: None,
    0x41: lambda _: True,
    0x42: lambda _: False,
    0x45: lambda _: [],
    0x56: any,
    0x72: lambda raw: struct.unpack(">f", raw)[0],
    0x82: lambda raw: struct.unpack(">d", raw)[0],
    0x73: lambda raw: raw.decode("utf-32-be"),
    0x83: lambda raw: _EPOCH + timedelta(milliseconds=_signed(raw)),
    0x98: lambda raw: UUID(bytes=raw),
    **dict.fromkeys([0x43, 0x44, 0x50, 0x52, 0x53, 0x60, 0x70, 0x80], int.from_bytes),
    **dict.fromkeys([0x51, 0x54, 0x55, 0x61, 0x71, 0x81], _signed),
    **dict.fromkeys([0xA0, 0xB0], bytes),
    **dict.fromkeys([0xA1, 0xB1, 0xA3, 0xB3], bytes.decode),  # strings and symbols
}
_LISTS, _MAPS, _ARRAYS = (0xC0, 0xD0), (0xC1, 0xD1), (0xE0, 0xF0)
# A type code's first hex digit gives the width of the value, or from 0xA on the width of its size.
_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16, 0xA: 1, 0xB: 4, 0xC: 1, 0xD: 4, 0xE: 1, 0xF: 4}


class _Reader:
    """Reads AMQP 1.0's types, apart from decimals and described ones, or raises `ValueError`."""

    def __init__(self, encoded: bytes) -> None:
        self._encoded = encoded
        self._at = 0

    def sections(self) -> list[Any]:
        values = []
        while self._at < len(self._encoded):
            if self._take(3) not in (_AMQP_VALUE, _DATA):
                raise ValueError("not a value or data section")
            values.append(self._value(self._number(1)))
        return values

    def _value(self, code: int) -> Any:
        if code not in _SCALARS and code not in _LISTS + _MAPS + _ARRAYS:
            raise ValueError("a type that JSON has nothing like")
        width = _WIDTHS[code >> 4]
        size = width if code < 0xA0 else self._number(width)
        if code in _SCALARS:
            return _SCALARS[code](self._take(size))
        count = self._number(width)
        shared = self._number(1) if code in _ARRAYS else None
        if shared is not None and _WIDTHS.get(shared >> 4) == 0:
            raise ValueError("items of no width would let a few bytes ask for any amount of memory")
        items = [self._value(self._number(1) if shared is None else shared) for _ in range(count)]
        return dict(zip(items[::2], items[1::2], strict=True)) if code in _MAPS else items

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width))

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._encoded):
            raise ValueError("cut short")
        return self._encoded[start : self._at]
