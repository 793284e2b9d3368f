"""The engine SPI: subclass `Engine`, and write `start` and `signal`."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import count
from typing import Any
from uuid import UUID

from flowbridge.backoff import backoff
from flowbridge.bridge import Bridge
from flowbridge.engines.emitter import Emitter
from flowbridge.engines.mailbox import identity
from flowbridge.errors import (
    DoNotRetry,
    FlowbridgeError,
    InvalidEvent,
    NotRunning,
    SettingsError,
    describe,
    is_outage,
)
from flowbridge.event import Event, payload
from flowbridge.event.attributes import quote
from flowbridge.patterns import matches
from flowbridge.settings import FLOW_IN

Key = str | Callable[[Event], object]
"""The attribute that holds an event's business key, or a function that gives it or None."""

_MAX_INSTANCE_ID = 255
_RECENT = 10_000

log = logging.getLogger("flowbridge")


class Outcome(StrEnum):
    STARTED = "started"
    DELIVERED = "delivered"
    KEPT = "kept"
    """The instance is not waiting for the event yet, and will get it when it does."""
    DUPLICATE = "duplicate"
    UNKNOWN = "unknown"
    FINISHED = "finished"
    """The instance has ended, and never read this event."""


class UnknownInstance(FlowbridgeError):
    """An event names an instance that does not exist. It is retried, as the start may be on its way."""


class InstanceFinished(FlowbridgeError):
    """An event is for an instance that has ended."""


@dataclass(frozen=True)
class Workflow:
    """A workflow definition, and the events that are meant for it."""

    name: str
    start: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()
    key: Key | None = None
    version: str = "1.0.0"
    data_type: Any = None
    """What the start event's data must fit."""


class Engine(ABC):
    """Finds the instance that each event is for, and acknowledges it once the engine holds it."""

    def __init__(self, bridge: Bridge, *, channel: str = FLOW_IN) -> None:
        prefix = bridge.settings.lifecycle_emit_prefix
        if not f"{prefix}.".startswith(bridge.settings.all_lifecycle_prefixes()):
            raise SettingsError(
                f"`lifecycle_prefixes` leaves out {prefix!r}: set `lifecycle_emit_prefix` too"
            )
        self.bridge = bridge
        self.channel = channel
        self.workflows: dict[str, Workflow] = {}
        self.outcomes: Counter[Outcome] = Counter()
        self._recent: OrderedDict[int, None] = OrderedDict()

    @abstractmethod
    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        """Durably starts the instance. If it exists, the event is a duplicate or a signal."""

    @abstractmethod
    async def signal(self, instance: str, event: Event) -> Outcome:
        """Durably hands an event to an instance, which must read each (source, id) only once."""

    def attach(
        self,
        name: str,
        *,
        start: str | Iterable[str] = (),
        signals: str | Iterable[str] = (),
        key: Key | None = None,
        version: str = "1.0.0",
        data_type: Any = None,
    ) -> Workflow:
        """Says which event types, or globs, start a workflow, and which its instances wait for."""
        if name in self.workflows:
            raise SettingsError(f"a workflow named {name!r} is attached already")
        workflow = self.workflows[name] = Workflow(
            name, _several(start), _several(signals), key, version, data_type
        )
        patterns = tuple(dict.fromkeys(workflow.start + workflow.signals))
        for index, pattern in enumerate(patterns):
            handler = partial(self._handle, workflow, patterns[:index])
            self.bridge.subscribe(handler, pattern, channel=self.channel)
        return workflow

    async def _handle(self, workflow: Workflow, earlier_patterns: tuple[str, ...], event: Event) -> None:
        if matches(event.type, earlier_patterns):
            return
        # Data that cannot be read is a dead letter, not a faulted workflow.
        event, starts = _storable(event), matches(event.type, workflow.start)
        if starts and workflow.data_type is not None:
            event.as_type(workflow.data_type)
        instance = self._instance_of(workflow, event, starts)
        if len(instance) > _MAX_INSTANCE_ID or not instance.isprintable():
            raise InvalidEvent(
                f"the instance id {quote(instance)} must be at most {_MAX_INSTANCE_ID} printable characters"
            )
        outcome = await (self.start(workflow, instance, event) if starts else self.signal(instance, event))
        self._count(outcome, instance, event)
        if outcome is Outcome.UNKNOWN:
            raise UnknownInstance(f"there is no workflow instance {quote(instance)}")
        if outcome is Outcome.FINISHED:
            raise InstanceFinished(f"the workflow instance {quote(instance)} has finished")

    def _instance_of(self, workflow: Workflow, event: Event, starts: bool) -> str:
        if (key := _business_key(workflow, event)) is not None:
            return f"{workflow.name}:{key}"
        settings = self.bridge.settings
        named = event.get_extension(settings.instance_attribute)
        if named and not starts:
            return str(named)
        if workflow.key is not None or not starts:
            lacks = [] if starts else [repr(settings.instance_attribute)]
            lacks += [] if workflow.key is None else ["business key"]
            raise DoNotRetry(
                f"the event has no {' and no '.join(lacks)} to name its {workflow.name!r} instance"
            )
        # With a task, the id is that of the workflow that sent the event.
        if not named or event.get_extension(settings.task_attribute):
            return f"{workflow.name}:{identity(event)}"
        if sum(each.key is None and matches(event.type, each.start) for each in self.workflows.values()) > 1:
            raise DoNotRetry(f"the event starts several workflows, which cannot share the id {quote(named)}")
        return str(named)

    def _count(self, outcome: Outcome, instance: str, event: Event) -> None:
        """Some engines drop a duplicate without saying so, so the latest events are remembered here."""
        seen = hash((instance, event.source, event.id))
        if outcome is Outcome.DELIVERED and seen in self._recent:
            outcome = Outcome.DUPLICATE
        self.outcomes[outcome] += 1
        if outcome not in (Outcome.UNKNOWN, Outcome.FINISHED):
            self._recent[seen] = None
            if len(self._recent) > _RECENT:
                self._recent.popitem(last=False)

    def emitter(self, workflow: str, instance: str) -> Emitter:
        version = self.workflows.get(workflow, Workflow(workflow)).version
        return Emitter(self.bridge.settings, workflow, instance, version)

    async def publish(self, event: Event, *, channel: str | None = None) -> None:
        """Waits out an outage or a bridge that is not running, which must not fault a workflow."""
        await _persist(partial(self.bridge.publish, event, channel=channel))

    async def report(self, events: Sequence[Event]) -> None:
        """Publishes lifecycle events. One that can never be published is logged, and the workflow goes on."""
        for event in events if self.bridge.settings.lifecycle else ():
            try:
                await self.publish(event)
            except FlowbridgeError as error:
                log.error("the lifecycle event %r cannot be published: %s", event, error)

    async def reject(self, instance: str, event: Event) -> None:
        """Dead-letters an event that was kept for an instance that ended without reading it."""
        error = InstanceFinished(
            f"the workflow instance {quote(instance)} finished without reading this event"
        )
        await _persist(partial(self.bridge.dead_letter, event, error, channel=self.channel))


def _storable(event: Event) -> Event:
    """What a codec has decoded goes on as JSON, since a replay cannot ask a schema registry."""
    data = event.data
    if (
        isinstance(data, bytes | None)
        or payload.MEDIA_TYPES[event.content_type or payload.JSON].kind != "binary"
    ):
        return event
    return event.replace(datacontenttype=payload.JSON, data=payload.dump(data, payload.JSON))


def _several(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _business_key(workflow: Workflow, event: Event) -> object:
    if workflow.key is None:
        return None
    try:
        key = workflow.key(event) if callable(workflow.key) else event.get_attributes().get(workflow.key)
    except (LookupError, TypeError, AttributeError):  # as from `event.data["order"]`
        return None
    if not isinstance(key, str | int | UUID | None):
        raise DoNotRetry(f"a business key is a string, a whole number or a UUID, not a {type(key).__name__}")
    return None if key == "" else key


async def _persist(send: Callable[[], Awaitable[None]]) -> None:
    for failures in count(1):
        try:
            return await send()
        except FlowbridgeError as error:
            if not is_outage(error):
                raise
            if not isinstance(error, NotRunning) or failures % 10 == 0:  # a start takes a moment
                log.warning("a workflow waits to publish: %s", describe(error))
        await asyncio.sleep(backoff(failures))
