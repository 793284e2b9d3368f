"""Makes the events of one workflow instance, with no I/O and nothing random."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote
from uuid import UUID, uuid5

from pydantic_core import to_json

from flowbridge.engines.lifecycle import Definition, Error, Kind, TaskData, WorkflowStarted
from flowbridge.event import Event
from flowbridge.settings import Settings

_NAMESPACE = UUID("5f0c8a52-7d1e-4b6a-9c3f-2e8b1d4a7c60")
_MAX_PAYLOAD = 256 * 1024  # so that no broker refuses a lifecycle event for its size


def stable_id(*parts: object) -> str:
    """The same UUID for the same parts, in every process and release."""
    return str(uuid5(_NAMESPACE, json.dumps(parts)))


@dataclass
class Emitter:
    """An event's id depends only on the instance, its type and its `position`, so a replay repeats it.

    A position is any string or number that the engine gives again for the same place in the same run.
    """

    settings: Settings
    workflow: str
    instance: str
    version: str = "1.0.0"
    clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    correlation_id: str | None = None
    causation_id: str | None = None

    def caused_by(self, event: Event) -> None:
        """What the instance emits from now on follows from this event."""
        self.correlation_id = self.correlation_id or event.get_extension("correlationid")
        self.causation_id = event.id

    def event(
        self, position: object, task: str | None, type: str, data: Any = None, /, **attributes: Any
    ) -> Event:
        ours = {
            "type": type,
            "id": stable_id(self.instance, position, type),
            "source": f"/workflows/{quote(self.workflow)}",
            "time": self.clock(),
            self.settings.instance_attribute: self.instance,
            self.settings.task_attribute: task,
            "correlationid": self.correlation_id,
            "causationid": self.causation_id,
        }
        return Event(ours | attributes, data)

    def lifecycle(self, position: object, kind: Kind, task: str | None = None, **facts: Any) -> Event:
        """`facts` are the fields of `kind` that only the engine knows. `error` is an exception."""
        settings, now = self.settings, self.clock()
        facts |= {name: now for name in kind.model_fields if name.endswith("_at")}
        if issubclass(kind, TaskData):
            assert task is not None
            facts |= {"workflow": self.instance, "task": "/" + task.replace("~", "~0").replace("/", "~1")}
        else:
            facts["name"] = self.instance
        if kind is WorkflowStarted:
            namespace = settings.service or "default"
            facts["definition"] = Definition(name=self.workflow, namespace=namespace, version=self.version)
        if "error" in facts:
            facts["error"] = Error.of(facts["error"], detail=settings.lifecycle_payloads)
        for name in facts.keys() & {"input", "output"}:
            facts[name] = _as_map(facts[name]) if settings.lifecycle_payloads else None
        data = kind(**facts).model_dump(mode="json", by_alias=True, exclude_none=True)
        return self.event(position, task, f"{settings.lifecycle_emit_prefix}.{kind.what}.v1", data, time=now)


def _as_map(value: object) -> dict[str, Any] | None:
    """None for what cannot be sent: reporting on a workflow must never make it fail."""
    try:
        document = to_json(value, inf_nan_mode="null")
    except ValueError:
        return None
    if value is None or len(document) > _MAX_PAYLOAD:
        return None
    plain = json.loads(document)
    return plain if isinstance(plain, dict) else {"value": plain}
