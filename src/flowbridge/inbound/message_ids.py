"""Names a message that may have no id of its own."""

from collections.abc import Mapping
from hashlib import blake2b
from uuid import UUID

from flowbridge.wire.message import Message, pack

ID_HEADER = "dead-letter-id"
BROKERS_HEADERS = ("x-delivery-count", "x-acquired-count", "x-death", "x-first-death-", "x-last-death-")
"""What RabbitMQ adds to a message that it delivers again."""


def message_id(message: Message, address: str, origin: Mapping[str, str]) -> str:
    """The same on redelivery, in its dead letter, and when that is replayed."""
    headers = [header for header in message.headers if not header[0].startswith(BROKERS_HEADERS)]
    if isinstance(known := dict(headers).get(ID_HEADER), str | bytes) and known:
        return known.decode(errors="replace") if isinstance(known, bytes) else known
    facts = pack([address, origin, message.key, headers, message.body])
    return str(UUID(bytes=blake2b(facts, digest_size=16).digest()))
