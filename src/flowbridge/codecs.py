"""Finds the codec for an event's media type."""

from contextlib import suppress
from fnmatch import fnmatchcase

from flowbridge.cache import BoundedCache
from flowbridge.errors import InvalidEvent
from flowbridge.event import Event, payload
from flowbridge.spi import Codec


class Codecs:
    def __init__(self) -> None:
        self.by_pattern: dict[str, Codec] = {}
        self._by_content_type = BoundedCache(self._find)

    def add(self, codec: Codec, media_types: tuple[str, ...]) -> None:
        self.by_pattern |= {pattern.lower(): codec for pattern in media_types}
        self._by_content_type.clear()

    def _find(self, content_type: str) -> Codec | None:
        essence = payload.MEDIA_TYPES[content_type].essence
        return next((codec for each, codec in self.by_pattern.items() if fnmatchcase(essence, each)), None)

    async def decode(self, event: Event) -> Event:
        codec = self._by_content_type[event.content_type or ""]
        if codec is None or (body := event.body) is None:
            return event
        return event.read_with(await codec.reader(body), body)

    def encode(self, event: Event) -> Event:
        codec = self._by_content_type[event.content_type or ""]
        if codec is None:
            return event
        with suppress(InvalidEvent):
            event.body  # noqa: B018 - an event that has its bytes keeps them
            return event
        data = event.data
        return event.read_with(lambda _: data, codec.write(event))
