"""Turns what RabbitMQ delivers into messages, and finished messages into acknowledgements."""

from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

from flowbridge.connectors.protocol import Delivery
from flowbridge.connectors.window import Window
from flowbridge.wire import AMQP

_AMQP_VALUE = b"\x00\x53\x77"
_DATA = b"\x00\x53\x75"
_NULL = b"\x40"
_LENGTH_BYTES = {b"\xa0": 1, b"\xa1": 1, b"\xb0": 4, b"\xb1": 4}  # binary and string, short and long


class AmqpDelivery(Delivery, gc=False, kw_only=True):
    properties: Any

    def origin(self) -> Mapping[str, str]:
        return origin_of(self.properties, self.event_type)


def origin_of(properties: Any, routing_key: str | None) -> dict[str, str]:
    kept = ("message_id", "correlation_id", "content_encoding", "reply_to")
    origin = {name.replace("_", "-"): getattr(properties, name) for name in kept}
    return {name: value for name, value in {"routing-key": routing_key, **origin}.items() if value}


def key_in(headers: Mapping[str, Any] | None) -> bytes | None:
    text = headers.get(str(AMQP.key_header)) if headers else None
    try:
        return None if text is None else b64decode(text)
    except (ValueError, TypeError):
        return None


class Acknowledgements(Window):
    def __init__(self, on_finish: Callable[[], object]) -> None:
        super().__init__(self._finished)
        self.unsent: list[int] = []
        self._notify = on_finish

    def _finished(self, tag: int) -> None:
        self.unsent.append(tag)
        self._notify()

    def take(self) -> list[tuple[int, bool]]:
        """The `(tag, multiple)` pairs to send: one for all before the oldest unfinished, then one each."""
        tags, self.unsent = self.unsent, []
        oldest = self.oldest
        before = [tag for tag in tags if oldest is None or tag < oldest]
        after = [(tag, False) for tag in tags if oldest is not None and tag > oldest]
        return [(max(before), True), *after] if before else after


def body_of(message: Any) -> bytes:
    body: bytes = message.body
    return unwrap_amqp_1_0(body) if message.header.properties.message_type == "amqp-1.0" else body


def unwrap_amqp_1_0(body: bytes) -> bytes:
    """RabbitMQ hands on an AMQP 1.0 body still encoded. One that is not text or bytes stays so."""
    if body == _AMQP_VALUE + _NULL:
        return b""
    parts, at = [], 0
    while at < len(body):
        width = _LENGTH_BYTES.get(body[at + 3 : at + 4])
        if width is None or body[at : at + 3] not in (_AMQP_VALUE, _DATA):
            return body
        start = at + 4 + width
        at = start + int.from_bytes(body[at + 4 : start])
        parts.append(body[start:at])
    return b"".join(parts) if at == len(body) else body
