"""Picks the events of one flow out of many, and puts them in the order of cause and effect. No I/O."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from heapq import heapify, heappop, heappush
from typing import Any

from flowbridge.errors import InvalidEvent
from flowbridge.event import Event
from flowbridge.settings import Settings

_NO_TIME = datetime.min.replace(tzinfo=UTC)
_ENDINGS = ("workflow.completed", "workflow.faulted", "workflow.cancelled")


@dataclass(eq=False)
class Step:
    event: Event
    channel: str | None
    instance: str | None
    lifecycle: str | None
    """What a lifecycle event reports, such as `workflow.started`."""
    failures: list[dict[str, str]] = field(default_factory=list)
    """The headers of its dead letters."""
    number: int = 0
    cause: "Step | None" = None

    def fact(self, *path: str) -> Any:
        with suppress(InvalidEvent, LookupError, TypeError):
            value = self.event.data
            for name in path:
                value = value[name]
            return value

    @property
    def label(self) -> str:
        facts = self.fact("task"), self.fact("error", "title"), self.fact("error", "detail")
        return (
            " ".join(map(str, filter(None, (self.lifecycle, *facts)))) if self.lifecycle else self.event.type
        )

    def seconds_after(self, other: "Step | None") -> float | None:
        if other is None or other.event.time is None or self.event.time is None:
            return None
        return (self.event.time - other.event.time).total_seconds()


class Flow:
    """Offer it every event, and do so again while it `wants_more`: a cause is known only from its effect."""

    def __init__(self, wanted: str, settings: Settings) -> None:
        self._wanted = wanted
        self._key = f":{wanted}"  # as in `<workflow>:<business key>`
        self.instance_attribute = settings.instance_attribute
        self._names = settings.instance_attribute, "correlationid", "id", "subject"
        self._prefixes = settings.all_lifecycle_prefixes()
        self._steps: dict[tuple[str, str], Step] = {}
        self._members: set[str] = set()  # the ids whose effects belong to the flow
        self._causes: set[str] = set()
        self._known_before = 0

    def offer(self, event: Event, channel: str | None, failure: dict[str, str] | None = None) -> None:
        get = event.get_attributes().get
        is_named = self._wanted in map(get, self._names) or str(get(self.instance_attribute)).endswith(
            self._key
        )
        if is_named or get("causationid") in self._members:
            self._members.add(event.id)
        elif event.id not in self._causes:
            return
        prefix = next((each for each in self._prefixes if event.type.startswith(each)), None)
        lifecycle = prefix and event.type.removeprefix(prefix).removesuffix(".v1")
        step = self._steps.setdefault(
            (event.source, event.id), Step(event, channel, get(self.instance_attribute), lifecycle)
        )
        if failure is not None and failure not in step.failures:
            step.failures.append(failure)
        if cause := get("causationid"):
            self._causes.add(cause)

    def wants_more(self) -> bool:
        has_grown, self._known_before = len(self._steps) > self._known_before, len(self._steps)
        return has_grown

    def timeline(self) -> list[Step]:
        """By time, but no effect before its cause, as clocks differ."""
        steps = list(self._steps.values())
        by_id = defaultdict(list)
        for step in steps:
            by_id[step.event.id].append(step)
        effects = defaultdict(list)
        for index, step in enumerate(steps):
            step.cause = next(
                (each for each in by_id[step.event.get_extension("causationid")] if each is not step), None
            )
            effects[step.cause].append((step.event.time or _NO_TIME, index))
        ordered: list[Step] = []
        for _ in range(2):  # the second time for events that claim to have caused each other
            heapify(due := effects.pop(None, None) or [each for rest in effects.values() for each in rest])
            while due:
                if not (step := steps[heappop(due)[1]]).number:
                    ordered.append(step)
                    step.number = len(ordered)
                    for effect in effects.pop(step, ()):
                        heappush(due, effect)
        return ordered


def failure_in_words(facts: dict[str, str]) -> str:
    error = facts.get("exception-class-name", "").rpartition(".")[2]
    return ": ".join(filter(None, [f"dead-lettered by {facts.get('group')}", error, facts.get("reason")]))


def findings(steps: list[Step]) -> list[tuple[str, bool]]:
    """Where the flow ended or stopped, each with whether that is trouble."""
    found = [
        (f"#{step.number} {step.label} was {failure_in_words(each)} (its id is {step.event.id})", True)
        for step in steps
        for each in step.failures
    ]
    reports, emits = defaultdict(list), {}
    for step in steps:
        if step.lifecycle:
            reports[step.instance].append(step)
        else:
            emits[step.instance] = step
    for instance, its_reports in reports.items():
        last = next((each for each in its_reports if each.lifecycle in _ENDINGS), its_reports[-1])
        emit = (
            f"; its last event was #{emits[instance].number} {emits[instance].label}"
            if instance in emits
            else ""
        )
        found += [
            (f"{instance} gave up the wait that began at #{each.number}", True)
            for each in _timeouts(its_reports)
        ]
        if last.lifecycle in _ENDINGS:
            took = duration(last.seconds_after(its_reports[0]))
            ending = last.label.removeprefix("workflow.") + (took and f" after {took}")
            found.append((f"{instance} {ending}{emit}", last.lifecycle != "workflow.completed"))
        else:
            is_waiting = last.lifecycle in ("workflow.correlation-started", "workflow.suspended")
            state = "has been waiting for an event since" if is_waiting else "has not been heard from since"
            found.append((f"{instance} {state} #{last.number}{emit}", True))
    if not reports:
        causes = {step.cause for step in steps}
        ends = [f"#{step.number} {step.label}" for step in steps if step not in causes and not step.failures]
        found += [(f"nothing followed {', '.join(ends)}", False)] if ends else []
    return found


def _timeouts(reports: list[Step]) -> list[Step]:
    waits = [each for each in reports if each.lifecycle in _ENDINGS or "correlation-" in str(each.lifecycle)]
    return [
        wait
        for wait, following in zip(waits, waits[1:], strict=False)  # noqa: RUF007
        if wait.lifecycle == "workflow.correlation-started"
        and following.lifecycle not in ("workflow.correlation-completed", "workflow.cancelled")
    ]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if abs(seconds) >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
