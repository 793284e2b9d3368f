"""The bridge's side: starts and signals workflows, and runs their activities."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.converter import TransferTypeConverter, transfer_type_convertible
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.engines.engine import Engine, Key, Outcome, Workflow
from flowbridge.engines.temporal.run import (
    ACTIVITY_TIMEOUT,
    EMIT,
    HAS_READ,
    REJECT,
    REPORT,
    SIGNAL,
    RunInterceptor,
    not_retryable,
)
from flowbridge.errors import FlowbridgeError, RetryLater
from flowbridge.event import Event
from flowbridge.event.annotations import data_type_in, data_type_of
from flowbridge.settings import FLOW_IN

_QUERY_TIMEOUT = timedelta(seconds=10)
_OUTAGES = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,  # how the client reports its own time-out
    RPCStatusCode.RESOURCE_EXHAUSTED,
)


class _AsJson(TransferTypeConverter[Event, str]):
    """Lets an `Event` be an argument of workflows, signals and activities, with any data converter."""

    transfer_type = str

    def to_transfer_type(self, value: Event) -> str:
        return wire.to_json(value)

    def from_transfer_type(self, value: str, type_hint: type[Event]) -> Event:
        return wire.from_json(value).as_type(data_type_in(type_hint) or Any)


transfer_type_convertible(_AsJson)(Event)


class TemporalEngine(Engine):
    def __init__(self, bridge: Bridge, client: Client, task_queue: str, *, channel: str = FLOW_IN) -> None:
        super().__init__(bridge, channel=channel)
        self._client = client
        self._task_queue = task_queue
        self._options: dict[str, dict[str, Any]] = {}
        self.plugin = SimplePlugin(
            "flowbridge",
            activities=[self._emit, self._report, self._reject],
            interceptors=[RunInterceptor(self)],
            workflow_runner=_letting_flowbridge_through,
        )

    def add(
        self,
        run: Callable[..., Awaitable[Any]] | str,
        *,
        start: str | Iterable[str] = (),
        signals: str | Iterable[str] = (),
        key: Key | None = None,
        version: str = "1.0.0",
        **options: Any,
    ) -> None:
        """Attaches a workflow, by its run method or its name. `Client.start_workflow` gets `options`."""
        if isinstance(run, type):
            raise TypeError(f"give the workflow's run method, as in `add({run.__name__}.run)`")
        name = run if isinstance(run, str) else run.__qualname__.split(".")[-2]
        data_type = None if isinstance(run, str) else data_type_of(run, position=1)
        self.attach(name, start=start, signals=signals, key=key, version=version, data_type=data_type)
        self._options[name] = {"workflow": run, "task_queue": self._task_queue, **options}

    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        options = self._options[workflow.name]
        try:
            with _waiting_out_outages():
                await self._client.start_workflow(
                    **options, arg=event, id=instance, id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE
                )
        except WorkflowAlreadyStartedError:
            return await self.signal(instance, event)
        return Outcome.STARTED

    async def signal(self, instance: str, event: Event) -> Outcome:
        handle = self._client.get_workflow_handle(instance)
        try:
            with _waiting_out_outages():
                await handle.signal(SIGNAL, event)
            return Outcome.DELIVERED
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        try:  # unknown and closed are the same error, but a closed instance answers queries
            has_read = await handle.query(HAS_READ, event, rpc_timeout=_QUERY_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return Outcome.UNKNOWN
        return Outcome.DUPLICATE if has_read else Outcome.FINISHED

    @activity.defn(name=EMIT)
    async def _emit(self, event: Event, channel: str | None) -> None:
        try:
            async with asyncio.timeout(ACTIVITY_TIMEOUT.total_seconds()):
                await self.publish(event, channel=channel)
        except FlowbridgeError as error:
            raise not_retryable(error) from None

    @activity.defn(name=REPORT)
    async def _report(self, documents: list[str]) -> None:
        async with asyncio.timeout(ACTIVITY_TIMEOUT.total_seconds()):
            await self.report([wire.from_json(document) for document in documents])

    @activity.defn(name=REJECT)
    async def _reject(self, instance: str, event: Event) -> None:
        async with asyncio.timeout(ACTIVITY_TIMEOUT.total_seconds()):
            await self.reject(instance, event)


@contextmanager
def _waiting_out_outages() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status in _OUTAGES and "larger than max" not in error.message:
            raise RetryLater(f"Temporal is away or busy ({error.status.name})") from error
        raise


def _letting_flowbridge_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("flowbridge"))
