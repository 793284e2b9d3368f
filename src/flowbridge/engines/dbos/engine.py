"""The bridge's side: registers workflows, starts them, and sends them events."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

from dbos import DBOS, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.engines.dbos.run import (
    REJECT,
    RUN,
    TOPIC,
    Run,
    call_user,
    to_the_end,
)
from flowbridge.engines.engine import Engine, Key, Outcome, Workflow
from flowbridge.engines.mailbox import identity
from flowbridge.errors import FlowbridgeError
from flowbridge.event import Event
from flowbridge.event.annotations import data_type_of
from flowbridge.settings import FLOW_IN

F = TypeVar("F", bound=Callable[..., Any])
_ENDED = ("SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED")
_DEFAULTS: dict[str, Any] = {"max_recovery_attempts": None}  # DBOS counts each restart during a wait

log = logging.getLogger("flowbridge")


class DBOSEngine(Engine):
    def __init__(self, bridge: Bridge, *, channel: str = FLOW_IN) -> None:
        super().__init__(bridge, channel=channel)
        self._functions: dict[str, Callable[..., Any]] = {}
        self.listening: set[str] = set()  # instances in this process that are sure to look for events again

    def workflow(
        self,
        *,
        start: str | Iterable[str] = (),
        signals: str | Iterable[str] = (),
        key: Key | None = None,
        version: str = "1.0.0",
        name: str | None = None,
        **options: Any,
    ) -> Callable[[F], F]:
        """In place of `@DBOS.workflow()`, which gets `options`. The start event is the only argument."""

        def register(function: F) -> F:
            workflow = self.attach(
                name or function.__name__,
                start=start,
                signals=signals,
                key=key,
                version=version,
                data_type=data_type_of(function),
            )

            async def run(*args: Any, flowbridge: dict[str, Any] | None = None, **kwargs: Any) -> Any:
                # Each instance keeps the setting that it began with, as replay needs the same steps.
                reports = flowbridge is None or flowbridge["lifecycle"]
                if flowbridge:
                    args = (wire.from_json(flowbridge["event"]).as_type(workflow.data_type or Any),)
                execution = Run(self, workflow, iscoroutinefunction(function), reports)
                return await execution.run(function, args, kwargs)

            as_workflow = DBOS.workflow(name=workflow.name, **_DEFAULTS | options)
            self._functions[workflow.name] = as_workflow(_like(function, run))
            return cast(F, self._functions[workflow.name])

        return register

    def step(self, *, name: str | None = None, **options: Any) -> Callable[[F], F]:
        """In place of `@DBOS.step()`, which gets `options`, for a step that reports its lifecycle."""

        def register(function: F) -> F:
            async def run(*args: Any, **kwargs: Any) -> Any:
                call = partial(call_user, function, args, kwargs)
                current = RUN.get(None)
                if current is None or DBOS.step_status is None or not self.bridge.settings.lifecycle:
                    return await call()
                return await current.task(name or function.__name__, iscoroutinefunction(function), call)

            return cast(F, DBOS.step(name=name, **options)(_like(function, run)))

        return register

    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        function = self._functions[workflow.name]
        record = {"event": wire.to_json(event), "lifecycle": self.bridge.settings.lifecycle}
        try:
            with SetWorkflowID(instance, workflow_id_reuse_policy="reject"):
                if iscoroutinefunction(function):
                    # Cancelled half-way, DBOS would record the workflow and not run it until a restart.
                    await asyncio.shield(DBOS.start_workflow_async(function, flowbridge=record))
                else:
                    await asyncio.to_thread(DBOS.start_workflow, function, flowbridge=record)
        except dbos_errors.DBOSWorkflowIDInUseError:
            return await self.signal(instance, event)
        return Outcome.STARTED

    async def signal(self, instance: str, event: Event) -> Outcome:
        return await asyncio.to_thread(self._send, instance, event)

    def _send(self, instance: str, event: Event) -> Outcome:
        found = DBOS.list_workflows(workflow_ids=[instance], load_output=False)
        if not found:
            return Outcome.UNKNOWN
        if _was_started_by(found[0], event):
            return Outcome.DUPLICATE
        if found[0].status in _ENDED:  # DBOS would take the message, and nobody would read it
            return Outcome.DUPLICATE if _has_read(instance, event) else Outcome.FINISHED
        if (version := found[0].app_version) not in (None, DBOS.application_version):
            text = "%r gets %r only once a process runs with its `application_version`, %r"
            log.warning(text, instance, event, version)
        DBOS.send(instance, wire.to_json(event), TOPIC, idempotency_key=identity(event))
        if instance in self.listening or not _is_closing(instance) or _has_read(instance, event):
            return Outcome.DELIVERED
        return Outcome.FINISHED


def _was_started_by(status: WorkflowStatus, event: Event) -> bool:
    record = status.input["kwargs"].get("flowbridge") if status.input else None
    return record is not None and identity(wire.from_json(record["event"])) == identity(event)


def _is_closing(instance: str) -> bool:
    """Only the last look for events leaves a `recv` as the last step: any other is followed by its sleep."""
    steps = DBOS.list_workflow_steps(instance, load_output=False)
    return bool(steps) and steps[-1]["function_name"] == "DBOS.recv"


def _has_read(instance: str, event: Event) -> bool:
    read = False
    for step in DBOS.list_workflow_steps(instance):
        if step["function_name"] == "DBOS.recv" and isinstance(step["output"], str):
            with suppress(FlowbridgeError):  # the workflow may get messages of its own
                read = read or identity(wire.from_json(step["output"])) == identity(event)
        elif step["function_name"] == REJECT and step["output"] == identity(event):
            return False
    return read


def _like(function: Callable[..., Any], run: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """`run` with the name of the user's function, and as blocking as it is."""
    if iscoroutinefunction(function):
        return wraps(function)(run)
    return wraps(function)(lambda *args, **kwargs: to_the_end(run(*args, **kwargs)))
