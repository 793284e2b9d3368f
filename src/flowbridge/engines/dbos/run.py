"""The workflow's side: emits, waits and reports, each as a DBOS step."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, TypeVar, cast

from dbos import DBOS
from dbos import error as dbos_errors

from flowbridge import wire
from flowbridge.engines import lifecycle
from flowbridge.engines.emitter import Emitter
from flowbridge.engines.engine import Workflow
from flowbridge.engines.mailbox import Mailbox, identity
from flowbridge.errors import FlowbridgeError
from flowbridge.event import Event

if TYPE_CHECKING:
    from flowbridge.engines.dbos.engine import DBOSEngine
T = TypeVar("T")

TOPIC = "flowbridge"
REJECT = "flowbridge.reject"
_FOREVER = 100 * 365 * 24 * 3600.0
RUN: ContextVar["Run"] = ContextVar("flowbridge.dbos")


def emit(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    """Publishes an event as a step of the calling workflow."""
    to_the_end(_current_run(is_async=False).emit(type, data, channel, attributes))


async def emit_async(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    await _current_run(is_async=True).emit(type, data, channel, attributes)


def receive(*types: str, timeout: float | None = None) -> Event:
    """The instance's next event of these types or globs. It raises `TimeoutError` after `timeout` seconds."""
    return to_the_end(_current_run(is_async=False).receive(types, timeout))


async def receive_async(*types: str, timeout: float | None = None) -> Event:
    return await _current_run(is_async=True).receive(types, timeout)


class Run:
    """One execution of an instance. For a `def` workflow its coroutines block, and never suspend."""

    def __init__(self, engine: "DBOSEngine", workflow: Workflow, is_async: bool, reports: bool) -> None:
        self.instance = str(DBOS.workflow_id)
        self.is_async = is_async
        self._engine = engine
        self._emitter: Emitter = engine.emitter(workflow.name, self.instance)
        self._gets_events = bool(workflow.signals or workflow.key)
        self._reports = reports
        self._mailbox = Mailbox()
        self._receiving = False

    async def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = RUN.set(self)
        self._engine.listening.add(self.instance)
        first = args[0] if args and isinstance(args[0], Event) else None
        try:
            if first:
                self._mailbox.mark_read(first)
                self._emitter.caused_by(first)
            await self._report(lifecycle.WorkflowStarted, input=first and first.data)
            try:
                output = await call_user(function, args, kwargs)
            except Exception as error:
                await self._finish(lifecycle.WorkflowFaulted, error=error)
                raise
            await self._finish(lifecycle.WorkflowCompleted, output=output)
            return output
        except (dbos_errors.DBOSWorkflowCancelledError, dbos_errors.DBOSWorkflowConflictIDError):
            await _await(self.is_async, self._report_if_cancelled())
            raise
        finally:
            self._engine.listening.discard(self.instance)
            RUN.reset(token)

    async def _report_if_cancelled(self) -> None:
        """No more steps can run. A cancellation during a step looks as if another process had taken over."""
        look = partial(
            DBOS.list_workflows, workflow_ids=[self.instance], status="CANCELLED", load_input=False
        )
        if await asyncio.to_thread(Context().run, look):
            await self._engine.report([self._emitter.lifecycle("end", lifecycle.WorkflowCancelled)])

    async def _finish(self, kind: lifecycle.Kind, **facts: Any) -> None:
        await self._report(kind, **facts)
        self._engine.listening.discard(self.instance)
        while True:
            for event in self._mailbox.unread.values():
                await self._step(REJECT, partial(self._reject, event))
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
        document = await DBOS.recv_async(TOPIC, timeout) if self.is_async else DBOS.recv(TOPIC, timeout)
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


def _current_run(*, is_async: bool) -> Run:
    run = RUN.get(None)
    if run is None or run.instance != DBOS.workflow_id or DBOS.step_id is not None:
        raise FlowbridgeError("emit and receive belong in an `@engine.workflow` function, outside its steps")
    if run.is_async != is_async:
        raise FlowbridgeError(
            "use emit and receive in a `def` workflow, and their `_async` forms in an async one"
        )
    return run


async def call_user(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return await function(*args, **kwargs) if iscoroutinefunction(function) else function(*args, **kwargs)


async def _await(is_async: bool, call: Coroutine[Any, Any, None]) -> None:
    return await call if is_async else asyncio.run(call)


async def _now() -> float:
    return time.time()


def to_the_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking workflow was suspended")
