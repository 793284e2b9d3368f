"""A message as a broker carries it."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

MAX_HEADERS = 1000
"""The most headers that a message, or attributes that a structured event, may have."""

pack = msgpack.Encoder(enc_hook=repr).encode


class Message(Struct, gc=False):
    headers: Sequence[tuple[str, Any]] = ()
    body: bytes | None = None
    content_type: str | None = None
    key: bytes | None = None
    event_type: str | None = None
    """For brokers that route by it. Decoding ignores it, as it does the key."""

    def weigh(self) -> int:
        """About how many bytes it takes."""
        # Packing the headers in C is faster than adding them up in Python, and sees into nested ones.
        return len(pack(self.headers)) + len(self.body or b"") + len(self.key or b"")


class Binding(Struct, frozen=True):
    """How a transport spells CloudEvents in binary mode."""

    prefix: str
    binary_headers: bool = False
    """Whether header values are bytes, not strings."""
    content_type_header: str | None = None
    """Where the content type goes, if the transport has no field for it."""
    key_header: str | None = None
    """Where a key that no attribute gives goes, in Base64, if the transport has no field for it."""
    null_bodies: bool = False
    """Whether it tells no body from an empty one. If not, only the absence of a content type does."""

    def header(self, name: str, text: str) -> tuple[str, str | bytes]:
        return name, text.encode() if self.binary_headers else text

    def key_in(self, headers: Mapping[str, Any] | None) -> bytes | None:
        text = headers.get(str(self.key_header)) if headers else None
        try:
            return None if text is None else b64decode(text)
        except (ValueError, TypeError):
            return None

    def fit(self, message: Message) -> Message:
        """A message of the user's making, with its headers and content type as the transport takes them."""
        headers = [
            self.header(name, value) if isinstance(value, str) else (name, value)
            for name, value in message.headers
        ]
        if self.binary_headers and not all(isinstance(value, bytes | None) for _, value in headers):
            raise TypeError("on this broker a header's value is a string, bytes or None")
        if not (isinstance(message.body, bytes | None) and isinstance(message.key, bytes | None)):
            raise TypeError("a message's body and key are bytes or None")
        if message.content_type and self.content_type_header:
            headers.append(self.header(self.content_type_header, message.content_type))
        return replace(message, headers=headers)


KAFKA = Binding("ce_", binary_headers=True, content_type_header="content-type", null_bodies=True)
AMQP = Binding("cloudEvents:", key_header="flowbridge-key")
