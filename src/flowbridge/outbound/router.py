"""The content-based router."""

from collections.abc import Callable, Iterable, Mapping

from flowbridge.errors import InvalidEvent, unknown_channel
from flowbridge.event import Event
from flowbridge.event.attributes import canonical, quote
from flowbridge.patterns import masks
from flowbridge.settings import FLOW_LIFECYCLE_OUT, FLOW_OUT, Outgoing, Settings

Predicate = Callable[[Event], object]


class Router:
    """Routes in code come first, then those in the settings, then the split into domain and lifecycle."""

    def __init__(self, settings: Settings, channels: Mapping[str, Outgoing]) -> None:
        self._lifecycle = settings.lifecycle
        self._lifecycle_prefixes = settings.all_lifecycle_prefixes()
        self._carried = {name: masks([each.types]) if each.types else None for name, each in channels.items()}
        self._in_code: list[tuple[Predicate, tuple[str, ...]]] = []
        routes = settings.routes
        self._targets = [self._known(route.channel) for route in routes]
        self._all = (1 << len(routes)) - 1
        # For each attribute: the routes that a value satisfies, and the routes that do not ask about it.
        self._attributes = [
            (
                name,
                masks(route.conditions.get(name, ()) for route in routes),
                sum(1 << number for number, route in enumerate(routes) if name not in route.conditions),
            )
            for name in {name for route in routes for name in route.conditions}
        ]

    def add(self, predicate: Predicate, channels: Iterable[str]) -> None:
        self._in_code.append((predicate, self._known(channels)))

    def _known(self, channels: Iterable[str]) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(channels))
        for name in names:
            if name != FLOW_LIFECYCLE_OUT:  # which may only be switched off
                self.require(name)
        return names

    def require(self, channel: str) -> None:
        if channel not in self._carried:
            raise unknown_channel("outgoing", channel, self._carried)

    def channels_for(self, event: Event, channel: str | None) -> tuple[str, ...]:
        """Empty for a lifecycle event when those are off. Raises unless each can take the event."""
        names = (channel,) if channel else self._route(event)
        for name in names:
            if name not in self._carried:
                self.require(name)
            if (carried := self._carried[name]) is not None and not carried[event.type]:
                raise stray(event, name)
        return names

    def _route(self, event: Event) -> tuple[str, ...]:
        attributes = event.get_attributes()
        is_lifecycle = attributes["type"].startswith(self._lifecycle_prefixes)
        if is_lifecycle and not self._lifecycle:
            return ()
        for predicate, channels in self._in_code:
            if predicate(event):
                return channels
        matching = self._all
        for name, satisfied, indifferent in self._attributes:
            value = attributes.get(name)
            if value is None:
                matching &= indifferent
            else:
                matching &= indifferent | satisfied[value if type(value) is str else canonical(name, value)]
        if matching:
            return self._targets[(matching & -matching).bit_length() - 1]  # the lowest bit is the first route
        return (FLOW_LIFECYCLE_OUT,) if is_lifecycle else (FLOW_OUT,)


def stray(event: Event, channel: str) -> InvalidEvent:
    return InvalidEvent(
        f"the channel {channel!r} does not carry the type {quote(event.type)}: see its `types`"
    )
