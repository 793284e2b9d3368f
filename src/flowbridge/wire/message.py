"""A message as a broker carries it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

MAX_HEADERS = 1000
"""The most headers that a message, or attributes that a structured event, may have."""

_HEADER_OVERHEAD = 16


class Message(Struct, gc=False):
    headers: Sequence[tuple[str, Any]] = ()
    body: bytes | None = None
    content_type: str | None = None
    key: bytes | None = None
    event_type: str | None = None
    """For brokers that route by it. Decoding ignores it, as it does the key."""

    def weigh(self) -> int:
        """About how many bytes it takes."""
        size = len(self.body or b"") + len(self.key or b"")
        for name, value in self.headers:
            try:
                size += len(name) + len(value)
            except TypeError:  # null, or a native number
                size += len(name) + _HEADER_OVERHEAD
        return size


class Binding(Struct, frozen=True):
    """How a transport spells CloudEvents in binary mode."""

    prefix: str
    binary_headers: bool = False
    """Whether header values are bytes, not strings."""
    content_type_header: str | None = None
    """Where the content type goes, if the transport has no field for it."""

    def header(self, name: str, text: str) -> tuple[str, str | bytes]:
        return name, text.encode() if self.binary_headers else text


KAFKA = Binding("ce_", binary_headers=True, content_type_header="content-type")
AMQP = Binding("cloudEvents:")
