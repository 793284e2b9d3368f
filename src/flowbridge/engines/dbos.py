"""Attaches DBOS workflows, both `def` and `async def`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

from dbos import DBOS, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.engines import lifecycle
from flowbridge.engines.emitter import Emitter
from flowbridge.engines.engine import Engine, Key, Outcome, Workflow
from flowbridge.engines.mailbox import Mailbox, identity
from flowbridge.errors import FlowbridgeError
from flowbridge.event import Event
from flowbridge.event.annotations import data_type_of
from flowbridge.settings import FLOW_IN

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_TOPIC = "flowbridge"
_REJECT = "flowbridge.reject"
_FOREVER = 100 * 365 * 24 * 3600.0
_ENDED = ("SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED")
_RUN: ContextVar["_Run"] = ContextVar("flowbridge.dbos")


def emit(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    """Publishes an event as a step of the calling workflow."""
    _to_the_end(_current_run(is_async=False).emit(type, data, channel, attributes))


async def emit_async(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    await _current_run(is_async=True).emit(type, data, channel, attributes)


def receive(*types: str, timeout: float | None = None) -> Event:
    """The instance's next event of these types or globs. It raises `TimeoutError` after `timeout` seconds."""
    return _to_the_end(_current_run(is_async=False).receive(types, timeout))


async def receive_async(*types: str, timeout: float | None = None) -> Event:
    return await _current_run(is_async=True).receive(types, timeout)


class DBOSEngine(Engine):
    def __init__(self, bridge: Bridge, *, channel: str = FLOW_IN) -> None:
        super().__init__(bridge, channel=channel)
        self._functions: dict[str, Callable[..., Any]] = {}
        self._listening: set[str] = set()  # instances in this process that are sure to look for events again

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
                return await _Run(self, workflow, iscoroutinefunction(function), reports).run(
                    function, args, kwargs
                )

            self._functions[workflow.name] = DBOS.workflow(name=workflow.name, **options)(
                _like(function, run)
            )
            return cast(F, self._functions[workflow.name])

        return register

    def step(self, *, name: str | None = None, **options: Any) -> Callable[[F], F]:
        """In place of `@DBOS.step()`, which gets `options`, for a step that reports its lifecycle."""

        def register(function: F) -> F:
            async def run(*args: Any, **kwargs: Any) -> Any:
                call = partial(_call, function, args, kwargs)
                current = _RUN.get(None)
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
        DBOS.send(instance, wire.to_json(event), _TOPIC, idempotency_key=identity(event))
        if instance in self._listening or not _is_closing(instance) or _has_read(instance, event):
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
        elif step["function_name"] == _REJECT and step["output"] == identity(event):
            return False
    return read


class _Run:
    """One execution of an instance. For a `def` workflow its coroutines block, and never suspend."""

    def __init__(self, engine: DBOSEngine, workflow: Workflow, is_async: bool, reports: bool) -> None:
        self.instance = str(DBOS.workflow_id)
        self.is_async = is_async
        self._engine = engine
        self._emitter: Emitter = engine.emitter(workflow.name, self.instance)
        self._gets_events = bool(workflow.signals or workflow.key)
        self._reports = reports
        self._mailbox = Mailbox()
        self._receiving = False

    async def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _RUN.set(self)
        self._engine._listening.add(self.instance)
        first = args[0] if args and isinstance(args[0], Event) else None
        try:
            if first:
                self._mailbox.mark_read(first)
                self._emitter.caused_by(first)
            await self._report(lifecycle.WorkflowStarted, input=first and first.data)
            try:
                output = await _call(function, args, kwargs)
            except Exception as error:
                await self._finish(lifecycle.WorkflowFaulted, error=error)
                raise
            await self._finish(lifecycle.WorkflowCompleted, output=output)
            return output
        except dbos_errors.DBOSWorkflowCancelledError:  # no more steps can run
            cancelled = self._emitter.lifecycle("end", lifecycle.WorkflowCancelled)
            await _await(self.is_async, self._engine.report([cancelled]))
            raise
        finally:
            self._engine._listening.discard(self.instance)
            _RUN.reset(token)

    async def _finish(self, kind: lifecycle.Kind, **facts: Any) -> None:
        await self._report(kind, **facts)
        self._engine._listening.discard(self.instance)
        while True:
            for event in self._mailbox.unread.values():
                await self._step(_REJECT, partial(self._reject, event))
            self._mailbox.unread.clear()
            if not (self._gets_events and await self._fetch(0)):
                return

    async def _reject(self, event: Event) -> str:
        await self._engine.reject(self.instance, event)
        return identity(event)

    async def emit(self, type: str, data: Any, channel: str | None, attributes: dict[str, Any]) -> None:
        async def publish() -> None:
            event = self._emitter.event(DBOS.step_id, f"emit-{DBOS.step_id}", type, data, **attributes)
            await self._engine.publish(event, channel=channel)

        await self._step("flowbridge.emit", publish)

    async def receive(self, types: tuple[str, ...], timeout: float | None) -> Event:
        if self._receiving:  # each would take the other's events from DBOS, and leave it waiting
            raise FlowbridgeError("a workflow has one `receive` at a time: give that one all the types")
        self._receiving = True
        try:
            await self._report(lifecycle.WorkflowCorrelationStarted)
            began = time.time() if timeout is None else await self._step("flowbridge.now", _now)
            deadline = began + (_FOREVER if timeout is None else timeout)
            while (event := self._mailbox.take(types)) is None:
                if not await self._fetch(max(deadline - time.time(), 0.001)):
                    raise TimeoutError(f"no event of {list(types) or 'any type'} came in {timeout:g} s")
        finally:
            self._receiving = False
        self._emitter.caused_by(event)
        await self._report(lifecycle.WorkflowCorrelationCompleted)
        return event

    async def _fetch(self, timeout: float) -> bool:
        document = await DBOS.recv_async(_TOPIC, timeout) if self.is_async else DBOS.recv(_TOPIC, timeout)
        if document is not None:
            self._mailbox.add(wire.from_json(document))
        return document is not None

    async def task(self, name: str, is_async: bool, call: Callable[[], Awaitable[T]]) -> T:
        """Reports from inside the user's step, so it adds none."""
        status = DBOS.step_status
        assert status
        attempt = status.current_attempt or 0

        async def report(kind: lifecycle.Kind, **facts: Any) -> None:
            event = self._emitter.lifecycle([status.step_id, attempt], kind, name, **facts)
            await _await(is_async, self._engine.report([event]))

        await report(lifecycle.TaskRetried if attempt else lifecycle.TaskStarted)
        try:
            output = await call()
        except Exception as error:
            await report(lifecycle.TaskFaulted, error=error)
            raise
        await report(lifecycle.TaskCompleted, output=output)
        return output

    async def _report(self, kind: lifecycle.Kind, **facts: Any) -> None:
        async def report() -> None:
            await self._engine.report([self._emitter.lifecycle(DBOS.step_id, kind, **facts)])

        if self._reports:
            await self._step(f"flowbridge.{kind.what}", report)

    async def _step(self, name: str, body: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self.is_async:
            return await DBOS.run_step_async({"name": name}, body)
        return DBOS.run_step({"name": name}, lambda: asyncio.run(body()))


def _current_run(*, is_async: bool) -> _Run:
    run = _RUN.get(None)
    if run is None or run.instance != DBOS.workflow_id or DBOS.step_id is not None:
        raise FlowbridgeError("emit and receive belong in an `@engine.workflow` function, outside its steps")
    if run.is_async != is_async:
        raise FlowbridgeError(
            "use emit and receive in a `def` workflow, and their `_async` forms in an async one"
        )
    return run


def _like(function: Callable[..., Any], run: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """`run` with the name of the user's function, and as blocking as it is."""
    if iscoroutinefunction(function):
        return wraps(function)(run)
    return wraps(function)(lambda *args, **kwargs: _to_the_end(run(*args, **kwargs)))


async def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return await function(*args, **kwargs) if iscoroutinefunction(function) else function(*args, **kwargs)


async def _await(is_async: bool, call: Coroutine[Any, Any, None]) -> None:
    return await call if is_async else asyncio.run(call)


async def _now() -> float:
    return time.time()


def _to_the_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking workflow was suspended")
