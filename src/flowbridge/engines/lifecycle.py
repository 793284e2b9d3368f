"""The data of lifecycle events, as the Open Workflow specification defines it."""

from datetime import datetime
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Status = Literal["pending", "running", "waiting", "suspended", "cancelled", "faulted", "completed"]

_ERRORS = "https://serverlessworkflow.io/spec/1.0.0/errors"
_MAX_DETAIL = 1000


class _Data(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True, defer_build=True)


class Definition(_Data):
    name: str
    namespace: str
    version: str


class Error(_Data):
    type: str
    status: int
    instance: str | None = None
    title: str | None = None
    detail: str | None = None

    @classmethod
    def of(cls, error: BaseException, *, detail: bool) -> Self:
        kind, status = ("timeout", 408) if isinstance(error, TimeoutError) else ("runtime", 500)
        text = str(error)[:_MAX_DETAIL].encode(errors="backslashreplace").decode() if detail else None
        return cls(type=f"{_ERRORS}/{kind}", status=status, title=type(error).__name__, detail=text)


class WorkflowData(_Data):
    what: ClassVar[str]
    name: str
    """The instance id."""


class TaskData(_Data):
    what: ClassVar[str]
    workflow: str
    """The instance id."""
    task: str
    """A JSON Pointer."""


class WorkflowStarted(WorkflowData):
    what = "workflow.started"
    definition: Definition
    started_at: datetime
    input: Any = None


class WorkflowSuspended(WorkflowData):
    what = "workflow.suspended"
    suspended_at: datetime


class WorkflowResumed(WorkflowData):
    what = "workflow.resumed"
    resumed_at: datetime


class WorkflowCorrelationStarted(WorkflowData):
    what = "workflow.correlation-started"
    started_at: datetime


class WorkflowCorrelationCompleted(WorkflowData):
    what = "workflow.correlation-completed"
    completed_at: datetime
    correlation_keys: dict[str, Any] | None = None


class WorkflowCancelled(WorkflowData):
    what = "workflow.cancelled"
    cancelled_at: datetime


class WorkflowFaulted(WorkflowData):
    what = "workflow.faulted"
    faulted_at: datetime
    error: Error


class WorkflowCompleted(WorkflowData):
    what = "workflow.completed"
    completed_at: datetime
    output: Any = None


class WorkflowStatusChanged(WorkflowData):
    what = "workflow.status-changed"
    updated_at: datetime
    status: Status


class TaskCreated(TaskData):
    what = "task.created"
    created_at: datetime


class TaskStarted(TaskData):
    what = "task.started"
    started_at: datetime


class TaskSuspended(TaskData):
    what = "task.suspended"
    suspended_at: datetime


class TaskResumed(TaskData):
    what = "task.resumed"
    resumed_at: datetime


class TaskRetried(TaskData):
    what = "task.retried"
    retried_at: datetime


class TaskCancelled(TaskData):
    what = "task.cancelled"
    cancelled_at: datetime


class TaskFaulted(TaskData):
    what = "task.faulted"
    faulted_at: datetime
    error: Error


class TaskCompleted(TaskData):
    what = "task.completed"
    completed_at: datetime
    output: Any = None


class TaskStatusChanged(TaskData):
    what = "task.status-changed"
    updated_at: datetime
    status: Status


Kind = type[WorkflowData] | type[TaskData]
