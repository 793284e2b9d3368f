"""Runs any bridge on a private broker in memory, and shows what passed through it."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Self, TypeVar

from cloudevents.core.base import BaseCloudEvent

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.bridge.running import Wiring
from flowbridge.connectors.memory import MemoryConnector, MemoryOptions, MemorySender, Topic
from flowbridge.errors import FlowbridgeError, InvalidEvent, unknown_channel
from flowbridge.event import Event
from flowbridge.inbound.dead_letters import PREFIX
from flowbridge.patterns import matches
from flowbridge.settings import FLOW_IN, PRIVATE_MEMORY, Channel, Settings

C = TypeVar("C", bound=Channel)

_POLL = 0.001


@dataclass(frozen=True)
class DeadLetter:
    message: wire.Message

    @property
    def reason(self) -> str:
        return str(dict(self.message.headers).get(PREFIX + "reason", ""))

    @property
    def event(self) -> Event | None:
        """None if the message was not a valid event."""
        try:
            return wire.decode(self.message)
        except InvalidEvent:
            return None

    def __repr__(self) -> str:
        return f"DeadLetter({self.event!r}, reason={self.reason!r})"


class Harness:
    """`async with Harness(bridge)` runs a bridge, or a profile, in memory, with no delay between retries."""

    def __init__(self, bridge: Bridge | str | os.PathLike[str] | None = None, *, timeout: float = 5) -> None:
        if not isinstance(bridge, Bridge):
            bridge = Bridge() if bridge is None else Bridge.from_file(bridge)
        self.bridge = bridge
        self._timeout = timeout
        self._broker = _RecordingConnector()
        self._original = bridge._wiring
        self._wiring = Wiring(_in_memory(bridge.settings), self._broker)

    async def __aenter__(self) -> Self:
        if self.bridge.health().running:
            raise FlowbridgeError("the bridge is already running: give the harness one that has not started")
        self.bridge._wiring = self._wiring
        await self.bridge.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.bridge.stop()
        finally:
            self.bridge._wiring = self._original

    async def send(self, *events: BaseCloudEvent | wire.Message, channel: str = FLOW_IN) -> None:
        """Puts events, or raw messages, on an incoming channel, and waits until the bridge is idle."""
        address = _lookup("incoming", self._wiring.incoming, channel).address
        instance = self._wiring.settings.instance_attribute
        self._broker.topics[address].append(
            [
                each
                if isinstance(each, wire.Message)
                else wire.encode(each, "binary", self._broker.binding, instance)
                for each in events
            ]
        )
        await self.idle()

    async def idle(self) -> None:
        """Waits until every event that has a handler is finished, with all that it caused."""
        await self._until(self._is_idle, "the bridge to be idle")

    async def wait_for(self, type: str, *, channel: str | None = None) -> Event:
        """The first published event of a type or glob. For work that goes on outside the handlers."""
        await self._until(lambda: self.published(type, channel=channel), f"an event of the type {type!r}")
        return self.published(type, channel=channel)[0]

    def published(self, type: str = "*", *, channel: str | None = None) -> list[Event]:
        """What was published so far, in order, on one outgoing channel or on all."""
        outgoing = self._wiring.outgoing
        channels = [_lookup("outgoing", outgoing, channel)] if channel else outgoing.values()
        events = map(wire.decode, self._sent_to({each.address for each in channels}))
        return [event for event in events if matches(event.type, [type])]

    def dead_letters(self, *, channel: str | None = None) -> list[DeadLetter]:
        incoming = self._wiring.incoming
        channels = [_lookup("incoming", incoming, channel)] if channel else incoming.values()
        return list(map(DeadLetter, self._sent_to({str(each.dead_letter) for each in channels})))

    def _sent_to(self, addresses: set[str]) -> list[wire.Message]:
        return [message for address, message in self._broker.sent if address in addresses]

    def _is_idle(self) -> bool:
        return self._is_quiet() and not self._busy_services()

    def _busy_services(self) -> list[object]:
        """Only when it is quiet: a service may block the loop, waiting for what a handler holds."""
        return [work for _, is_busy in self.bridge._extensions.services if (work := is_busy())]

    def _is_quiet(self) -> bool:
        health = self.bridge.health()
        for name, channel in self._wiring.incoming.items():
            state = health.incoming[name]
            group = self._broker.topics[channel.address].groups.get(str(channel.group))
            if state.handlers and (group is None or group.backlog or state.in_flight or not state.consuming):
                return False
        return not any(state.in_flight for state in health.outgoing.values())

    async def _until(self, condition: Callable[[], object], what: str) -> None:
        deadline = monotonic() + self._timeout
        await asyncio.sleep(0)
        while not condition():
            if monotonic() > deadline:
                raise AssertionError(f"waited {self._timeout:g} s for {what}.\n{self._report()}")
            await asyncio.sleep(_POLL)

    def _report(self) -> str:
        lines = [f"published on {name}: {self.published(channel=name)}" for name in self._wiring.outgoing]
        lines += [
            f"{name}: {state.handlers} handlers, {state.handled} handled, {state.in_flight} unfinished, "
            f"{state.unmatched} unmatched, dead letters: {self.dead_letters(channel=name)}"
            for name, state in self.bridge.health().incoming.items()
        ]
        if self._is_quiet():
            lines += [f"a service is busy: {work}" for work in self._busy_services()]
        return "\n".join(lines)


class _RecordingSender(MemorySender):
    def __init__(self, topic: Topic, address: str, sent: list[tuple[str, wire.Message]]) -> None:
        super().__init__(topic, MemoryOptions())
        self._address = address
        self._sent = sent

    async def send(self, messages: Sequence[wire.Message]) -> Mapping[int, Exception]:
        failures = await super().send(messages)
        self._sent += [(self._address, message) for message in messages]
        return failures


class _RecordingConnector(MemoryConnector):
    def __init__(self) -> None:
        super().__init__(PRIVATE_MEMORY, MemoryOptions())
        self.sent: list[tuple[str, wire.Message]] = []

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> MemorySender:
        return _RecordingSender(self.topics[address], address, self.sent)


def _in_memory(settings: Settings) -> Settings:
    swap = {"url": PRIVATE_MEMORY, "options": {}}

    def moved(channel: C, **changes: object) -> C:
        """One address on two brokers must stay two."""
        broker = "" if channel.url == settings.url else f"{channel.url.redacted} "
        return channel.model_copy(update={**swap, "address": broker + channel.address, **changes})

    incoming = {
        name: moved(channel, retry=channel.retry.model_copy(update={"delay": 0}))
        for name, channel in settings.incoming_channels().items()
    }
    outgoing = {name: moved(channel) for name, channel in settings.outgoing_channels().items()}
    return settings.model_copy(
        update={**swap, "incoming": settings.incoming | incoming, "outgoing": settings.outgoing | outgoing}
    )


def _lookup(direction: str, channels: Mapping[str, C], name: str) -> C:
    if name not in channels:
        raise unknown_channel(direction, name, channels)
    return channels[name]
