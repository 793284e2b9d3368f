"""The workflow's side, which is replayed with it."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    is_cancelled_exception,
)
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    HandleSignalInput,
    HandleUpdateInput,
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from flowbridge import wire
from flowbridge.engines import lifecycle
from flowbridge.engines.mailbox import Mailbox
from flowbridge.errors import FlowbridgeError, InvalidEvent
from flowbridge.event import Event

if TYPE_CHECKING:
    from flowbridge.engines.temporal.engine import TemporalEngine

# These names are in workflow histories.
SIGNAL, HAS_READ, _MEMO = "flowbridge.event", "flowbridge.has_read", "flowbridge"
EMIT, REPORT, REJECT = "flowbridge.emit", "flowbridge.report", "flowbridge.reject"
_REPORTS = "flowbridge.lifecycle"
ACTIVITY_TIMEOUT = timedelta(seconds=10)  # also how long a dead worker's emit waits for another
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=5))
_MAX_PAYLOAD = 2_000_000  # past the server's limit, the workflow would be stuck and not told
_MAX_MEMO = 1_500_000  # the rest of the limit is for the user's own
_MAX_REPORTS = 3  # in one activity
_RUN: ContextVar["_Run"] = ContextVar("flowbridge.temporal")


async def emit(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    """Publishes an event by an activity of the calling workflow."""
    await _current_run().emit(type, data, channel, attributes)


async def receive(*types: str, timeout: float | timedelta | None = None) -> Event:
    """The instance's next event of these types or globs. It raises `TimeoutError` after `timeout`."""
    return await _current_run().receive(types, timeout)


class _Run:
    """The part of the adapter that lives in the workflow, and is replayed with it."""

    def __init__(self, engine: "TemporalEngine") -> None:
        info = workflow.info()
        name = (
            info.workflow_type
            if info.workflow_type in engine.workflows
            else type(workflow.instance()).__name__
        )
        self._emitter = replace(engine.emitter(name, info.workflow_id), clock=workflow.now)
        self._carried = workflow.memo_value(_MEMO, None) if info.continued_run_id else None
        self._mailbox = Mailbox.load(self._carried) if self._carried else Mailbox()
        # The marker records the setting that a run began with, as replay needs the same activities.
        asks = engine.bridge.settings.lifecycle or workflow.unsafe.is_replaying()
        self._reports = asks and workflow.patched(_REPORTS)
        self._unreported: list[str] = []
        self._reporting: asyncio.Task[None] | None = None
        self._emits = self._reported = 0
        self._continue: Callable[[], NoReturn]

    async def run(self, call: Callable[[], Awaitable[Any]], args: Sequence[Any]) -> Any:
        first = args[0] if args and isinstance(args[0], Event) else None
        if self._carried:
            self._emitter.correlation_id, self._emitter.causation_id = self._carried["cause"]
        else:
            if first:
                self._mailbox.mark_read(first)
                self._emitter.caused_by(first)
            self.report(lifecycle.WorkflowStarted, input=first and first.data)
        workflow.set_signal_handler(SIGNAL, self._on_event)
        workflow.set_query_handler(HAS_READ, self._has_read)
        try:
            output = await call()
        except workflow.ContinueAsNewError:
            await self._settle()
            await self._reject_overflow()
            self._continue()  # again, with the events that came meanwhile
        except (Exception, asyncio.CancelledError) as error:
            if is_cancelled_exception(error):
                await self._finish(lifecycle.WorkflowCancelled)
            elif workflow.is_failure_exception(error):  # any other fails the task, and the workflow lives on
                await self._finish(lifecycle.WorkflowFaulted, error=error)
            raise
        await self._finish(lifecycle.WorkflowCompleted, output=output)
        return output

    def _on_event(self, event: Event) -> None:
        self._mailbox.add(event)

    def _has_read(self, event: Event) -> bool:
        return self._mailbox.has_read(event)

    async def _finish(self, kind: lifecycle.Kind, **facts: Any) -> None:
        self.report(kind, **facts)
        await self._settle()
        unread = self._mailbox.unread
        while unread:  # Temporal does not close a workflow that has a signal on its way
            await _activity(REJECT, self._emitter.instance, unread.pop(next(iter(unread))))

    async def _reject_overflow(self) -> None:
        """What does not fit the memo is dead-lettered, largest first, or the workflow would be stuck."""
        unread = self._mailbox.unread
        while (excess := len(json.dumps(self._mailbox.dump())) - _MAX_MEMO) > 0:
            sizes = {key: len(json.dumps(wire.to_json(event))) for key, event in unread.items()}
            for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if excess > 0 and (event := unread.pop(key, None)):
                    excess -= sizes[key]
                    await _activity(REJECT, self._emitter.instance, event)

    async def emit(self, type: str, data: Any, channel: str | None, attributes: dict[str, Any]) -> None:
        self._emits += 1
        position = [workflow.info().run_id, self._emits]
        try:
            event = self._emitter.event(position, f"emit-{self._emits}", type, data, **attributes)
            document = wire.to_json(event)
            if len(document) > _MAX_PAYLOAD // 6 and (size := len(json.dumps(document))) > _MAX_PAYLOAD:
                raise InvalidEvent(f"the event takes {size} bytes; Temporal carries {_MAX_PAYLOAD}")
        except InvalidEvent as error:
            raise not_retryable(error) from None
        await _activity(EMIT, document, channel)

    async def receive(self, types: tuple[str, ...], timeout: float | timedelta | None) -> Event:
        self.report(lifecycle.WorkflowCorrelationStarted)
        while (event := self._mailbox.take(types)) is None:  # another wait may have been quicker
            await workflow.wait_condition(lambda: self._mailbox.peek(types) is not None, timeout=timeout)
        self._emitter.caused_by(event)
        self.report(lifecycle.WorkflowCorrelationCompleted)
        return event

    def report(self, kind: lifecycle.Kind, task: str | None = None, **facts: Any) -> None:
        """The workflow does not wait: the events follow it, in order."""
        if self._reports:
            self._reported += 1
            event = self._emitter.lifecycle([workflow.info().run_id, self._reported], kind, task, **facts)
            self._unreported.append(wire.to_json(event))
            if self._reporting is None or self._reporting.done():
                self._reporting = asyncio.create_task(self._keep_reporting())

    async def _keep_reporting(self) -> None:
        while self._unreported:
            batch, self._unreported = self._unreported[:_MAX_REPORTS], self._unreported[_MAX_REPORTS:]
            await _activity(REPORT, batch)

    async def _settle(self) -> None:
        await asyncio.sleep(0)  # lets the handlers of signals that have arrived run
        while self._reporting and not self._reporting.done():
            await asyncio.shield(self._reporting)

    def task_ended(self, task: str, handle: "asyncio.Future[Any]") -> None:
        error = asyncio.CancelledError() if handle.cancelled() else handle.exception()
        if error is None:
            self.report(lifecycle.TaskCompleted, task, output=handle.result())
        elif is_cancelled_exception(error):
            self.report(lifecycle.TaskCancelled, task)
        else:
            cause = error.cause if isinstance(error, ActivityError) else None
            self.report(lifecycle.TaskFaulted, task, error=cause or error)

    def continue_as_new(self, outbound: WorkflowOutboundInterceptor, input: ContinueAsNewInput) -> NoReturn:
        """The mailbox goes along in the memo, which a payload codec covers, unlike a header."""
        self._continue = partial(self.continue_as_new, outbound, input)
        memo = input.memo or {name: RawValue(payload) for name, payload in workflow.info().raw_memo.items()}
        cause = [self._emitter.correlation_id, self._emitter.causation_id]
        outbound.continue_as_new(
            replace(input, memo={**memo, _MEMO: {**self._mailbox.dump(), "cause": cause}})
        )


class RunInterceptor(Interceptor):
    def __init__(self, engine: "TemporalEngine") -> None:
        self._inbound = type("Inbound", (_Inbound,), {"engine": engine})

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type["_Inbound"]:
        return self._inbound


class _Inbound(WorkflowInboundInterceptor):
    engine: "TemporalEngine"

    @cached_property
    def _run(self) -> _Run:
        return _Run(self.engine)

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        _RUN.set(self._run)
        return await self._run.run(partial(super().execute_workflow, input), input.args)

    async def handle_signal(self, input: HandleSignalInput) -> None:
        _RUN.set(self._run)
        await super().handle_signal(input)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        _RUN.set(self._run)
        return await super().handle_update_handler(input)


class _Outbound(WorkflowOutboundInterceptor):
    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        handle, run = super().start_activity(input), _RUN.get(None)
        if run and input.activity not in (EMIT, REPORT, REJECT):
            run.report(lifecycle.TaskStarted, input.activity)
            handle.add_done_callback(partial(run.task_ended, input.activity))
        return handle

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        _current_run().continue_as_new(self.next, input)


def _current_run() -> _Run:
    if (run := _RUN.get(None)) is None:
        raise FlowbridgeError(
            "emit and receive belong in a workflow whose Worker has `plugins=[engine.plugin]`"
        )
    return run


async def _activity(name: str, *args: object) -> None:
    await workflow.execute_activity(
        name, args=args, start_to_close_timeout=ACTIVITY_TIMEOUT, retry_policy=_RETRY
    )


def not_retryable(error: Exception) -> ApplicationError:
    return ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
