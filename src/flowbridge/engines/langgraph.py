"""Attaches LangGraph graphs. An instance is a thread of the graph's checkpointer."""

import asyncio
import json
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from traceback import walk_tb
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.config import get_config
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt, interrupt

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.engines import lifecycle
from flowbridge.engines.emitter import Emitter
from flowbridge.engines.engine import Engine, Key, Outcome, Workflow
from flowbridge.engines.mailbox import Mailbox
from flowbridge.errors import FlowbridgeError, SettingsError
from flowbridge.event import Event
from flowbridge.settings import FLOW_IN

Graph = Pregel[Any, Any, Any, Any]
Lock = Callable[[str], AbstractAsyncContextManager[object]]

# These names are in checkpoints.
_WAIT, _SENT, _NAMESPACE = "flowbridge.receive", "flowbridge.sent", "flowbridge"
_RECORD_ID = "00000000-0000-6000-8000-000000000000"

_ONE_PROCESS = ("langgraph.checkpoint.memory", "langgraph.checkpoint.sqlite")
_RUN: ContextVar["_Run"] = ContextVar("flowbridge.langgraph")

log = logging.getLogger("flowbridge")


async def aemit(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    """Publishes an event from a node, once, however often the node is retried or resumed."""
    await _current_run().emit(type, data, channel, attributes)


def emit(type: str, data: Any = None, *, channel: str | None = None, **attributes: Any) -> None:
    """`aemit` for a `def` node."""
    run = _current_run()
    if get_ident() == run.thread:
        raise FlowbridgeError("in an async node, write `await aemit(...)`")
    asyncio.run(run.emit(type, data, channel, attributes))


def receive(*types: str) -> Event:
    """Interrupts the node until the instance has an event of these types or globs."""
    return wire.from_json(interrupt({_WAIT: list(types), _SENT: _current_run().sent_by_this_task()}))


def _current_run() -> "_Run":
    if (run := _RUN.get(None)) is None:
        raise FlowbridgeError(
            "emit and receive belong in a node of a graph that a LangGraphEngine is running"
        )
    return run


@dataclass
class _Record:
    """What LangGraph does not keep. It is one checkpoint, in a namespace of its own in the thread."""

    workflow: str
    start: str
    mailbox: Mailbox
    answer: list[str] = field(default_factory=list)
    """The latest wait's interrupt id and its event, saved before the graph is resumed with it."""
    ended: bool = False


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
        self._graphs: dict[str, tuple[Graph, Callable[[Event], Any]]] = {}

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
        self._graphs[name] = graph.copy({"checkpointer": self._checkpointer}), input

    async def start(self, workflow: Workflow, instance: str, event: Event) -> Outcome:
        async with self._lock(instance):
            if record := await self._load(instance):
                return await _Run(self, instance, record).offer(event)
            run = _Run(self, instance, _Record(workflow.name, wire.to_json(event), Mailbox()))
            await run.begin()
            return Outcome.STARTED

    async def signal(self, instance: str, event: Event) -> Outcome:
        async with self._lock(instance):
            record = await self._load(instance)
            return await _Run(self, instance, record).offer(event) if record else Outcome.UNKNOWN

    async def resume(self, instance: str, command: Command[Any]) -> None:
        """Answers an interrupt of your own, and runs the instance on to its next wait."""
        async with self._lock(instance):
            record = await self._load(instance)
            if record is None or record.ended:
                raise FlowbridgeError(f"the workflow instance {instance!r} is unknown or has finished")
            await _Run(self, instance, record).run(command)

    @asynccontextmanager
    async def _lock(self, instance: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(instance, asyncio.Lock()), self._shared_lock(instance):
            yield

    async def _load(self, instance: str) -> _Record | None:
        saved = await self._checkpointer.aget(_config(instance, _NAMESPACE))
        if saved is None:
            return None
        fields = json.loads(saved["channel_values"]["record"])
        return _Record(**fields | {"mailbox": Mailbox.load(fields["mailbox"])})

    async def _save(self, instance: str, record: _Record) -> None:
        text = json.dumps(vars(record) | {"mailbox": record.mailbox.dump()})
        versions: Any = {"record": self._checkpointer.get_next_version(None, None)}
        checkpoint = empty_checkpoint()
        checkpoint.update(
            {"id": _RECORD_ID, "channel_values": {"record": text}, "channel_versions": versions}
        )
        await self._checkpointer.aput(_config(instance, _NAMESPACE), checkpoint, {}, versions)


class _Run:
    """Takes one instance as far as it can go. It holds the instance's lock."""

    def __init__(self, engine: LangGraphEngine, instance: str, record: _Record) -> None:
        self.engine = engine
        self.emitter: Emitter = engine.emitter(record.workflow, instance)
        self._instance = instance
        self._config = _config(instance, "")
        self._record = record
        self._graph, self._input_of = engine._graphs[record.workflow]
        self._start = wire.from_json(record.start)
        self._reports = engine.bridge.settings.lifecycle
        self._resumed_tasks: dict[str, str] = {}  # their ids, and those of their interrupts
        self._unsaved = False
        self.thread = get_ident()
        # An emit is no LangGraph task, as a retried node would get the results of other calls.
        self._emits: Counter[object] = Counter()
        self._sent: set[str] = set()
        self._sent_by: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.emitter.caused_by(self._start)
        if record.answer:
            self.emitter.caused_by(wire.from_json(record.answer[1]))

    async def emit(self, type: str, data: Any, channel: str | None, attributes: dict[str, Any]) -> None:
        execution = get_runtime().execution_info
        assert execution
        self._emits[place := (execution.task_id, execution.node_attempt, type)] += 1
        node = get_config()["metadata"]["langgraph_node"]
        event = self.emitter.event([execution.task_id, self._emits[place]], node, type, data, **attributes)
        if event.id not in self._sent:
            await self.engine.publish(event, channel=channel)
            self._sent.add(event.id)
        self._sent_by[execution.task_id][event.id] = None

    def sent_by_this_task(self) -> list[str]:
        """Its wait keeps these ids, for when it runs again from the top."""
        execution = get_runtime().execution_info
        return list(self._sent_by[execution.task_id]) if execution else []

    async def begin(self) -> None:
        first_input = self._input_of(self._start)
        self._record.mailbox.mark_read(self._start)
        await self._save()
        await self._report("start", lifecycle.WorkflowStarted, input=first_input)
        await self.run({} if first_input is None else first_input)  # None would mean "resume"

    async def offer(self, event: Event) -> Outcome:
        mailbox = self._record.mailbox
        is_new = event not in mailbox
        waits = None if self._record.ended else await self._catch_up()
        if waits is None:
            return Outcome.DUPLICATE if mailbox.has_read(event) else Outcome.FINISHED
        mailbox.add(event)
        self._unsaved = is_new
        if command := await self._answer(waits):
            await self.run(command)
        if self._unsaved:
            await self._save()
        if not is_new:
            return Outcome.DUPLICATE
        return Outcome.DELIVERED if mailbox.has_read(event) else Outcome.KEPT

    async def _catch_up(self) -> list[Interrupt] | None:
        """Finishes what a crash cut short. Returns what the instance waits for, or None if it has ended."""
        state = await self._graph.aget_state(self._config)
        self._resumed_tasks = {each.id: each.interrupts[0].id for each in state.tasks if each.interrupts}
        self._sent.update(*(wait.value[_SENT] for wait in filter(_is_ours, state.interrupts)))
        if state.created_at is None:
            await self.begin()
        elif not state.tasks:
            await self._end(lifecycle.WorkflowCompleted, output=state.values)
        elif not state.interrupts or any(
            not each.interrupts for each in state.tasks if each.name in state.next
        ):
            await self.run(None)
        else:
            return list(state.interrupts)
        return None if self._record.ended else list((await self._graph.aget_state(self._config)).interrupts)

    async def run(self, command: Any) -> None:
        token = _RUN.set(self)
        try:
            while True:
                output, waits = await self._stream(command)
                if not waits:
                    break
                for wait in filter(_is_ours, waits):
                    await self._report(wait.id, lifecycle.WorkflowCorrelationStarted)
                if (command := await self._answer(waits)) is None:
                    return
        except Exception as error:
            frames = walk_tb(error.__traceback__)
            if any(frame.f_locals.get("self") is self._graph.checkpointer for frame, _ in frames):
                raise  # not the graph's doing, so the event is retried
            log.exception("the workflow instance %r has faulted", self._instance)
            await self._end(lifecycle.WorkflowFaulted, error=error)
        else:
            await self._end(lifecycle.WorkflowCompleted, output=output)
        finally:
            _RUN.reset(token)

    async def _stream(self, input: Any) -> tuple[Any, list[Interrupt]]:
        output, waits = None, dict[str, Interrupt]()
        self._emits.clear()
        modes: Any = ["values", "tasks"] if self._reports else ["values"]
        async for part in self._graph.astream(
            input, self._config, stream_mode=modes, durability="sync", version="v2"
        ):
            if part["type"] == "values":
                output = part["data"]
                waits |= {wait.id: wait for wait in part["interrupts"]}
            elif part["type"] == "tasks":
                await self._report_task(part["data"])
        return output, list(waits.values())

    async def _answer(self, waits: list[Interrupt]) -> Command[Any] | None:
        """The command that gives one of the waits its event."""
        record, ours = self._record, list(filter(_is_ours, waits))
        # If the last answer's wait is still open, a crash came between the two.
        if not (record.answer and any(wait.id == record.answer[0] for wait in ours)):
            for wait in ours:
                if event := record.mailbox.take(tuple(wait.value[_WAIT])):
                    record.answer = [wait.id, wire.to_json(event)]
                    self.emitter.caused_by(event)
                    await self._save()
                    break
            else:
                return None
        wait_id, document = record.answer
        await self._report(wait_id, lifecycle.WorkflowCorrelationCompleted)
        return Command(resume={wait_id: document})

    async def _end(self, kind: lifecycle.Kind, **facts: Any) -> None:
        record = self._record
        await self._report("end", kind, **facts)
        for event in record.mailbox.unread.values():
            await self.engine.reject(self._instance, event)
        record.ended = True
        # Otherwise the graph's own state says it all.
        if self._reports or record.mailbox.unread or kind is lifecycle.WorkflowFaulted:
            record.mailbox.unread.clear()
            await self._save()

    async def _report_task(self, task: Any) -> None:
        name, resumed_from = task["name"], self._resumed_tasks.get(task["id"])
        if "input" in task:
            kind = lifecycle.TaskResumed if resumed_from else lifecycle.TaskStarted
            await self._report(resumed_from or task["id"], kind, name)
        elif task["interrupts"]:
            self._resumed_tasks[task["id"]] = wait_id = task["interrupts"][0]["id"]
            await self._report(wait_id, lifecycle.TaskSuspended, name)
        elif task["error"]:
            await self._report(task["id"], lifecycle.TaskFaulted, name, error=task["error"])
        else:
            await self._report(task["id"], lifecycle.TaskCompleted, name, output=task["result"])

    async def _report(
        self, position: str, kind: lifecycle.Kind, task: str | None = None, **facts: Any
    ) -> None:
        if self._reports:
            await self.engine.report([self.emitter.lifecycle(position, kind, task, **facts)])

    async def _save(self) -> None:
        await self.engine._save(self._instance, self._record)
        self._unsaved = False


def _config(instance: str, namespace: str) -> RunnableConfig:
    return {"configurable": {"thread_id": instance, "checkpoint_ns": namespace}}


def _is_ours(wait: Interrupt) -> bool:
    return isinstance(wait.value, dict) and _WAIT in wait.value
