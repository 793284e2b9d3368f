"""The approval on LangGraph, with its SQLite checkpointer."""

from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.sides.approval import ATTACHED, Approvals, ThroughTheBridge
from flowbridge.engines.langgraph import LangGraphEngine, aemit, receive


@asynccontextmanager
async def graph_that(announces, waits):
    async def check(order):
        return order

    async def ask(order):
        await announces("requested", order)
        return order | waits()

    async def confirm(order):
        await announces("confirmed", order)

    builder = (
        StateGraph(dict).add_sequence([check, ask, ("check_again", check), confirm]).add_edge(START, "check")
    )
    with TemporaryDirectory() as directory:
        async with AsyncSqliteSaver.from_conn_string(f"{directory}/graph.db") as checkpointer:
            yield builder.compile(checkpointer)


class Attached(ThroughTheBridge):
    @asynccontextmanager
    async def running(self):
        async with graph_that(aemit, lambda: receive("approved").data) as graph:
            LangGraphEngine(self.bridge, graph.checkpointer).add("approval", graph, **ATTACHED)
            async with self.bridge:
                yield


class Reporting(Attached):
    lifecycle = True


class Bare(Approvals):
    as_step = staticmethod(task)  # how LangGraph keeps a side effect from being repeated on resume

    @asynccontextmanager
    async def running(self):
        async def announce(type_, order):
            self.heard[type_, order["id"]].set()

        async with graph_that(self.as_step(announce), lambda: interrupt("approved")) as self._graph:
            yield

    async def place(self, order):
        await self._invoke(order, order)

    async def approve(self, order):
        await self._invoke(order, Command(resume={"approved_by": "finance"}))

    async def _invoke(self, order, command):
        await self._graph.ainvoke(command, {"configurable": {"thread_id": order["id"]}}, durability="sync")


class Repeating(Bare):
    as_step = staticmethod(lambda function: function)
