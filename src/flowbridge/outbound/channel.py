"""An outgoing channel: the broker's address and users' own publishers."""

import asyncio
from base64 import b64encode
from collections.abc import Sequence

from msgspec.structs import replace

from flowbridge import wire
from flowbridge.connectors.link import Link
from flowbridge.errors import InvalidEvent, too_large
from flowbridge.event import Event
from flowbridge.outbound.outlet import Failures, Outlet
from flowbridge.outbound.own_publishers import OwnPublishers
from flowbridge.settings import Outgoing
from flowbridge.spi import EventPublisher, Formatter


class Batch:
    """Events on their way to one channel."""

    __slots__ = ("events", "messages", "size")

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.messages: list[wire.Message] = []
        self.size = 0

    def add(self, event: Event, message: wire.Message, size: int) -> "Batch":
        self.events.append(event)
        self.messages.append(message)
        self.size += size
        return self


class OutgoingChannel:
    def __init__(
        self,
        settings: Outgoing,
        link: Link | None,
        publishers: Sequence[EventPublisher],
        instance_attribute: str,
        formatter: Formatter | None,
    ) -> None:
        """Without a link, the publishers take the place of the broker."""
        self.outlet = Outlet(link, settings.address, settings.publish_timeout) if link else None
        self._publishers = publishers
        self._own = OwnPublishers(publishers, settings.publish_timeout)
        self._mode = "plain" if formatter else settings.mode
        self._formatter = formatter or _data_alone
        self._max_bytes = settings.max_event_bytes
        self._instance_attribute = instance_attribute
        binding = link.connector.binding if link else wire.KAFKA
        self._binding = replace(binding, prefix=settings.header_prefix or binding.prefix)

    def encode(self, event: Event, key: bytes | None = None) -> tuple[wire.Message, int]:
        """The message and its size. `key` takes the place of the event's own."""
        if self._mode == "plain":
            message, implied = self._format(event), None
        else:
            message = wire.encode(event, self._mode, self._binding, self._instance_attribute)
            implied = message.key
        message.key = key or message.key
        if message.key and message.key != implied and (header := self._binding.key_header):
            message.headers = [*message.headers, (header, b64encode(message.key).decode())]
        try:
            size = message.weigh()
        except UnicodeEncodeError:
            raise InvalidEvent(f"an attribute of {event!r} is not valid Unicode") from None
        if size > self._max_bytes:
            raise too_large("event", size, self._max_bytes)
        return message, size

    def _format(self, event: Event) -> wire.Message:
        formatted = self._formatter(event)
        if not isinstance(formatted, wire.Message):
            raise TypeError(f"the formatter {self._formatter!r} must return a flowbridge.wire.Message")
        message = self._binding.fit(formatted)
        message.key = message.key or wire.key_of(event, self._instance_attribute)
        message.event_type = message.event_type or event.type
        return message

    def send(self, batch: Batch) -> asyncio.Future[Failures]:
        """Takes the batch's place in the order now."""
        if self.outlet is None:
            return self._own.send(batch.events, batch.messages, None)
        confirmed = self.outlet.send(batch.messages, batch.size)
        return self._own.send(batch.events, batch.messages, confirmed) if self._publishers else confirmed

    async def close(self) -> None:
        if self.outlet:
            await self.outlet.close()
        await self._own.flush()


def _data_alone(event: Event) -> wire.Message:
    return wire.Message(body=event.body, content_type=event.content_type)
