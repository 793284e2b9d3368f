"""Ties an outgoing event to the workflow that emits it and to the event that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from flowbridge.event import Event

CAUSE: ContextVar[Event | None] = ContextVar("flowbridge.cause", default=None)
"""The event that is being handled."""

_WORKFLOW: ContextVar[tuple[str, str | None] | None] = ContextVar("flowbridge.workflow", default=None)


@contextmanager
def workflow_context(instance_id: str, task_id: str | None = None) -> Iterator[None]:
    """Events published inside the block carry this workflow instance and task."""
    token = _WORKFLOW.set((instance_id, task_id))
    try:
        yield
    finally:
        _WORKFLOW.reset(token)


@dataclass(frozen=True)
class Correlation:
    """The decorator that adds the correlation attributes. What the event already has is kept."""

    instance_attribute: str
    task_attribute: str

    def __call__(self, event: Event) -> Event:
        cause, workflow = CAUSE.get(), _WORKFLOW.get()
        if cause is None and workflow is None:
            return event
        instance, task = workflow or (None, None)
        added = {}
        # An event that is passed on did not cause itself.
        if cause is not None and (cause.id != event.id or cause.source != event.source):
            added = {"correlationid": cause.get_extension("correlationid"), "causationid": cause.id}
            if workflow is None:
                instance = cause.get_extension(self.instance_attribute)
                task = cause.get_extension(self.task_attribute)
        own = event.get_attributes()
        if own.get(self.instance_attribute) in (None, instance):  # a task means nothing in another instance
            added |= {self.instance_attribute: instance, self.task_attribute: task}
        missing = {
            name: value for name, value in added.items() if value is not None and own.get(name) is None
        }
        return event.replace(**missing) if missing else event
