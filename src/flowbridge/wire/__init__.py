"""CloudEvents to messages and back, with no I/O."""

from flowbridge.wire.decoding import content_type_of, decode, from_json
from flowbridge.wire.encoding import encode, key_of, to_json
from flowbridge.wire.message import AMQP, KAFKA, MAX_HEADERS, Binding, Message

__all__ = [
    "AMQP",
    "KAFKA",
    "MAX_HEADERS",
    "Binding",
    "Message",
    "content_type_of",
    "decode",
    "encode",
    "from_json",
    "key_of",
    "to_json",
]
