"""The bridge's side: locks an instance, and keeps its record in the checkpointer."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.types import Command

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.engines.engine import Engine, Key, Outcome, Workflow
from flowbridge.engines.langgraph.run import (
    NAMESPACE,
    Graph,
    Record,
    Run,
    config_of,
)
from flowbridge.engines.mailbox import Mailbox
from flowbridge.errors import FlowbridgeError, RetryLater, SettingsError, is_connection_error
from flowbridge.event import Event
from flowbridge.settings import FLOW_IN

Lock = Callable[[str], AbstractAsyncContextManager[object]]
_RECORD_ID = "00000000-0000-6000-8000-000000000000"

_ONE_PROCESS = ("langgraph.checkpoint.memory", "langgraph.checkpoint.sqlite")


class LangGraphEngine(Engine):
    """It runs a graph inside the handler of its event, up to the next wait. So a redelivery recovers it."""

    def __init__(
        self,
        bridge: Bridge,
        checkpointer: BaseCheckpointSaver[Any],
        *,
        lock: Lock | None = None,
        channel: str = FLOW_IN,
    ) -> None:
        super().__init__(bridge, channel=channel)
        if type(checkpointer).__name__ in ("SqliteSaver", "PostgresSaver"):
            raise SettingsError(f"the engine awaits its checkpointer: use Async{type(checkpointer).__name__}")
        if lock is None and not any(
            each.__module__.startswith(_ONE_PROCESS) for each in type(checkpointer).mro()
        ):
            raise SettingsError(
                "replicas that share a checkpointer would run one thread twice: give `lock=`, such as "
                "`flowbridge.sql.Store(bridge, postgres_url).lock`"
            )
        self._checkpointer = checkpointer
        self._shared_lock = lock or nullcontext
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.graphs: dict[str, tuple[Graph, Callable[[Event], Any]]] = {}

    def add(
        self,
        name: str,
        graph: Graph,
        *,
        start: str | Iterable[str],
        signals: str | Iterable[str] = (),
        key: Key | None = None,
        version: str = "1.0.0",
        input: Callable[[Event], Any] = Event.get_data,
    ) -> None:
        """Attaches a compiled graph. `input` makes the graph's input from the start event."""
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:  # a pause would look like a crash
            raise SettingsError(
                f"the graph {name!r} has breakpoints: call `interrupt()` in its nodes instead"
            )
        self.attach(name, start=start, signals=signals, key=key, version=version)
        self.graphs[name] = graph.copy({"checkpointer": self._checkpointer}), input

    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        async with self._lock(instance):
            if record := await self._load(instance):
                return await Run(self, instance, record).offer(event)
            run = Run(self, instance, Record(workflow.name, wire.to_json(event), Mailbox()))
            await run.begin()
            return Outcome.STARTED

    async def signal(self, instance: str, event: Event) -> Outcome:
        async with self._lock(instance):
            record = await self._load(instance)
            return await Run(self, instance, record).offer(event) if record else Outcome.UNKNOWN

    async def resume(self, instance: str, command: Command[Any]) -> None:
        """Answers an interrupt of your own, and runs the instance on to its next wait."""
        async with self._lock(instance):
            record = await self._load(instance)
            if record is None or record.ended:
                raise FlowbridgeError(f"the workflow instance {instance!r} is unknown or has finished")
            await Run(self, instance, record).run(command)

    @asynccontextmanager
    async def _lock(self, instance: str) -> AsyncIterator[None]:
        try:
            async with self._locks.setdefault(instance, asyncio.Lock()), self._shared_lock(instance):
                yield
        except Exception as error:  # a node's own errors end in the instance, and never get here
            if is_connection_error(error):
                raise RetryLater(f"the checkpointer is away ({type(error).__name__})") from error
            raise

    async def _load(self, instance: str) -> Record | None:
        saved = await self._checkpointer.aget(config_of(instance, NAMESPACE))
        if saved is None:
            return None
        fields = json.loads(saved["channel_values"]["record"])
        return Record(**fields | {"mailbox": Mailbox.load(fields["mailbox"])})

    async def save(self, instance: str, record: Record) -> None:
        text = json.dumps(vars(record) | {"mailbox": record.mailbox.dump()})
        versions: Any = {"record": self._checkpointer.get_next_version(None, None)}
        checkpoint = empty_checkpoint()
        checkpoint.update(
            {"id": _RECORD_ID, "channel_values": {"record": text}, "channel_versions": versions}
        )
        await self._checkpointer.aput(config_of(instance, NAMESPACE), checkpoint, {}, versions)
