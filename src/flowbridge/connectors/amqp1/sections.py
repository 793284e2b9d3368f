"""The bytes of an AMQP message. Text and bytes are handled here, and rarer types by proton.

proton's own `Message` is several times slower, and keeps only one of a body's data sections.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from struct import Struct
from typing import Any

import proton

from flowbridge.wire import Message
from flowbridge.wire.amqp_values import unwrap_amqp_1_0

_PROPERTIES, _APPLICATION_PROPERTIES, _DATA, _SEQUENCE, _VALUE = range(0x73, 0x78)
_CONSTANTS = {0x40: None, 0x41: True, 0x42: False, 0x43: 0}
_BINARY, _STRING, _SYMBOL, _LIST, _MAP = 0xB0, 0xB1, 0xB3, 0xD0, 0xD1
_LONG_FORM = 0x10  # the bit of a type's code that makes its size take four bytes, not one
_DURABLE_HEADER = b"\x00\x53\x70\xc0\x02\x01\x41"
_CONTENT_TYPE_FIELD = 6
_ORIGIN_FIELDS = {0: "message-id", 3: "subject", 4: "reply-to", 5: "correlation-id", 7: "content-encoding"}
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)

_sized = Struct(">BI").pack
_section = Struct(">HBBII").pack  # 0x0053, the section, a list or map, its size, its count


def write(message: Message, message_id: str) -> bytes:
    fields = _write(message_id) + b"\x40" * (_CONTENT_TYPE_FIELD - 1) + _write(message.content_type, _SYMBOL)
    headers = dict(message.headers)
    pairs = b"".join([_write(name) + _write(value) for name, value in headers.items()])
    body = message.body or b""
    return b"".join(
        (
            _DURABLE_HEADER,
            _section(0x53, _PROPERTIES, _LIST, len(fields) + 4, _CONTENT_TYPE_FIELD + 1),
            fields,
            _section(0x53, _APPLICATION_PROPERTIES, _MAP, len(pairs) + 4, 2 * len(headers)),
            pairs,
            bytes((0, 0x53, _DATA)),
            _sized(_BINARY, len(body)),
            body,
        )
    )


def _write(value: Any, text_type: int = _STRING) -> bytes:
    if isinstance(value, str):
        text = value.encode()
        return _sized(text_type, len(text)) + text
    if isinstance(value, datetime):
        value = proton.timestamp((value.astimezone(UTC) - _EPOCH) // _MILLISECOND)
    data = proton.Data()
    data.put_object(value)
    return bytes(data.encode())


def read(raw: bytes) -> tuple[dict[str, Any], bytes | None, str | None, list[Any]]:
    """The headers, body, content type and properties. What cannot be read is all body, for a dead letter."""
    headers: dict[str, Any] = {}
    fields: list[Any] = []
    parts, at = [], 0
    try:
        while at < len(raw):
            start = at
            section, at = (raw[at + 2], at + 3) if raw[at + 1] == 0x53 else _read(raw, at + 1)
            value, at = _read(raw, at)
            if raw[start] or not 0x70 <= section <= 0x78 or at > len(raw):
                raise ValueError("not a section")
            if section == _PROPERTIES:
                fields = list(value)
            elif section == _APPLICATION_PROPERTIES and value:
                headers = dict(zip(map(str.__str__, value[::2]), value[1::2], strict=True))
            elif section in (_DATA, _SEQUENCE, _VALUE):
                value = value.encode() if type(value) is str else value
                parts.append(value if type(value) is bytes else unwrap_amqp_1_0(raw[start:at]))
    except Exception:  # whatever a producer sent, it must not stop the queue
        return {}, raw, None, []
    content_type = fields[_CONTENT_TYPE_FIELD] if len(fields) > _CONTENT_TYPE_FIELD else None
    body = None if parts == [None] else b"".join(filter(None, parts))
    return headers, body, content_type if type(content_type) is str else None, fields


def origin_of(fields: list[Any]) -> dict[str, str]:
    kept = {name: fields[at] for at, name in _ORIGIN_FIELDS.items() if at < len(fields)}
    return {name: str(value) for name, value in kept.items() if value is not None}


def _read(raw: bytes, at: int) -> tuple[Any, int]:
    """A value and its end. A map comes as a list of its keys and values."""
    code = raw[at]
    if code in _CONSTANTS:
        return _CONSTANTS[code], at + 1
    if code < 0xA0:
        return _read_scalar(raw, at)
    if code & _LONG_FORM:
        start = at + 5
        end = start + int.from_bytes(raw[at + 1 : start])
    else:
        start = at + 2
        end = start + raw[at + 1]
    kind = code | _LONG_FORM
    if kind in (_STRING, _SYMBOL):
        return raw[start:end].decode(), end
    if kind not in (_LIST, _MAP):
        return raw[start if kind == _BINARY else at : end], end
    items, at = [], start + (4 if code & _LONG_FORM else 1)
    while at < end:
        item, at = _read(raw, at)
        items.append(item)
    return items, end


def _read_scalar(raw: bytes, at: int) -> tuple[Any, int]:
    data: Any = proton.Data()
    end = at + data.decode(memoryview(raw)[at:])
    data.rewind()
    data.next()
    if data.type() == data.DESCRIBED:
        return raw[at:end], end
    value = data.get_object()
    if isinstance(value, proton.timestamp):
        with suppress(OverflowError):
            return _EPOCH + value * _MILLISECOND, end
    return (float(value) if isinstance(value, float) else value), end
