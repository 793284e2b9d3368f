"""Turns a channel's deliveries into events, wrapping those that are not CloudEvents if it is told to."""

from collections.abc import Callable
from contextlib import suppress

from flowbridge import wire
from flowbridge.connectors import Delivery
from flowbridge.errors import InvalidEvent, NotAnEvent, describe, too_large
from flowbridge.event import Event
from flowbridge.inbound.message_ids import message_id
from flowbridge.outbound.router import stray
from flowbridge.patterns import masks
from flowbridge.settings import Incoming, Plain
from flowbridge.spi import Wrapper


def reader_for(channel: str, settings: Incoming, wrapper: Wrapper | None) -> Callable[[Delivery], Event]:
    wrap = wrapper or (wrapper_of(settings.plain) if settings.plain else None)
    carried, limit = masks([settings.types]) if settings.types else None, settings.max_event_bytes

    def read(delivery: Delivery) -> Event:
        size = delivery.window.unfinished.get(delivery.position, 0)
        if size > limit:
            raise too_large("message", size, limit)
        if delivery.doomed:
            raise InvalidEvent(delivery.doomed)
        try:
            event = wire.decode(delivery)
        except NotAnEvent:
            if wrap is None:
                raise
            event = _wrapped(wrap, delivery, settings.address)
        if carried is not None and not carried[event.type]:
            raise stray(event, channel)
        return event

    return read


def _wrapped(wrap: Wrapper, delivery: Delivery, address: str) -> Event:
    try:
        return Event.of(wrap(delivery, message_id(delivery, address, delivery.origin())))
    except InvalidEvent:
        raise
    except Exception as error:
        raise InvalidEvent(f"the channel's wrapper failed with {describe(error)}") from error


def wrapper_of(plain: Plain) -> Wrapper:
    def wrap(message: wire.Message, event_id: str) -> Event:
        attributes = {"specversion": "1.0", "id": event_id, "source": plain.source, "type": plain.type}
        if content_type := plain.datacontenttype or wire.content_type_of(message):
            attributes["datacontenttype"] = content_type
        if message.key:
            with suppress(UnicodeDecodeError):
                attributes["partitionkey"] = message.key.decode()
        return Event.assemble(attributes, message.body or None)

    return wrap
