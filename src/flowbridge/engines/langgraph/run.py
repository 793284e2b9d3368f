"""The graph's side: runs one instance from wait to wait."""

import asyncio
import logging
from collections import Counter, defaultdict
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt, interrupt

from flowbridge import wire
from flowbridge.engines import lifecycle
from flowbridge.engines.emitter import Emitter
from flowbridge.engines.engine import Outcome
from flowbridge.engines.mailbox import Mailbox
from flowbridge.errors import FlowbridgeError
from flowbridge.event import Event

if TYPE_CHECKING:
    from flowbridge.engines.langgraph.engine import LangGraphEngine

Graph = Pregel[Any, Any, Any, Any]

# These names are in checkpoints.
_WAIT, _SENT, NAMESPACE = "flowbridge.receive", "flowbridge.sent", "flowbridge"
_RUN: ContextVar["Run"] = ContextVar("flowbridge.langgraph")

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


def _current_run() -> "Run":
    if (run := _RUN.get(None)) is None:
        raise FlowbridgeError(
            "emit and receive belong in a node of a graph that a LangGraphEngine is running"
        )
    return run


@dataclass
class Record:
    """What LangGraph does not keep. It is one checkpoint, in a namespace of its own in the thread."""

    workflow: str
    start: str
    mailbox: Mailbox
    answer: list[str] = field(default_factory=list)
    """The latest wait's interrupt id and its event, saved before the graph is resumed with it."""
    ended: bool = False


class Run:
    """Takes one instance as far as it can go. It holds the instance's lock."""

    def __init__(self, engine: "LangGraphEngine", instance: str, record: Record) -> None:
        self.engine = engine
        self.emitter: Emitter = engine.emitter(record.workflow, instance)
        self._instance = instance
        self._config = config_of(instance, "")
        self._record = record
        self._graph, self._input_of = engine.graphs[record.workflow]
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
        parts: Any = self._graph.astream(
            input, self._config, stream_mode=modes, durability="sync", version="v2"
        )
        async with aclosing(parts):  # so that no node runs on after the lock is released
            async for part in parts:
                if part["type"] == "values":
                    output = part["data"]
                    waits |= {wait.id: wait for wait in part["interrupts"]}
                else:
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
        await self.engine.save(self._instance, self._record)
        self._unsaved = False


def config_of(instance: str, namespace: str) -> RunnableConfig:
    return {"configurable": {"thread_id": instance, "checkpoint_ns": namespace}}


def _is_ours(wait: Interrupt) -> bool:
    return isinstance(wait.value, dict) and _WAIT in wait.value
