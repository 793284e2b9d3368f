"""Writes an event as a message."""

from typing import Any, Literal

from cloudevents.core.base import BaseCloudEvent

from flowbridge.errors import InvalidEvent
from flowbridge.event import Event, payload
from flowbridge.event.attributes import canonical
from flowbridge.wire import envelope
from flowbridge.wire.message import KAFKA, MAX_HEADERS, Binding, Message


def encode(
    event: BaseCloudEvent,
    mode: Literal["binary", "structured"] = "binary",
    binding: Binding = KAFKA,
    instance_attribute: str = "flowinstanceid",
) -> Message:
    """The message for an event: attributes as headers in binary mode, one JSON body in structured mode."""
    event = Event.of(event)
    attributes = event.get_attributes()
    if len(attributes) >= MAX_HEADERS:
        raise InvalidEvent(f"the event has {len(attributes)} attributes; it must have under {MAX_HEADERS}")
    content_type = event.content_type
    headers: list[tuple[str, Any]] = []
    try:
        # Data that is itself an envelope would be taken for the event, so it needs one around it.
        if mode == "binary" and not (content_type and payload.MEDIA_TYPES[content_type].is_envelope):
            body = event.body
            prefix, as_bytes = binding.prefix, binding.binary_headers
            unlabelled = body is None and not binding.null_bodies
            if unlabelled:
                content_type = None
            for name, value in attributes.items():
                if value is not None and (name != "datacontenttype" or unlabelled):
                    text = value if type(value) is str else canonical(name, value)
                    headers.append((prefix + name, text.encode() if as_bytes else text))
        elif mode in ("binary", "structured"):
            body, content_type = envelope.write(event), envelope.CONTENT_TYPE
        else:
            raise ValueError(f"the mode is 'binary' or 'structured', not {mode!r}")
        if content_type and binding.content_type_header:
            headers.append(binding.header(binding.content_type_header, content_type))
        return Message(headers, body, content_type, key_of(event, instance_attribute), attributes["type"])
    except UnicodeEncodeError as error:
        raise InvalidEvent(f"an attribute of {event!r} is not valid Unicode: {error.reason}") from None


def to_json(event: BaseCloudEvent) -> str:
    """The event in the JSON event format: the form to store it in."""
    body = encode(event, "structured").body
    assert body is not None
    return body.decode()


def key_of(event: Event, instance_attribute: str = "flowinstanceid") -> bytes | None:
    """What the event is ordered by: `partitionkey`, else the instance id, else `subject`."""
    attributes = event.get_attributes()
    for name in ("partitionkey", instance_attribute, "subject"):
        value = attributes.get(name)
        if value is not None and value != "":
            return (value if type(value) is str else canonical(name, value)).encode()
    return None
