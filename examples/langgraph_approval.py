"""The order approval on LangGraph, with SQLite.

python examples/langgraph_approval.py [channels/kafka.toml]
"""

import asyncio
from tempfile import TemporaryDirectory
from typing import TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from shop import APPROVED, CONFIRMED, PLACED, REQUESTED, place_and_approve_an_order, profile

from flowbridge import Bridge
from flowbridge.engines.langgraph import LangGraphEngine, aemit, receive


class Order(TypedDict, total=False):
    order: str
    total: str
    approved_by: str


async def ask(order: Order) -> Order:
    await aemit(REQUESTED, order)
    return receive(APPROVED).data


async def confirm(order: Order) -> None:
    await aemit(CONFIRMED, order)


graph = StateGraph(Order).add_sequence([ask, confirm]).add_edge(START, "ask").compile()


async def main(directory: str) -> None:
    async with AsyncSqliteSaver.from_conn_string(f"{directory}/graph.db") as checkpointer:
        bridge = Bridge.from_file(profile())
        engine = LangGraphEngine(bridge, checkpointer)
        engine.add("approval", graph, start=PLACED, signals=APPROVED, key="subject")
        async with bridge:
            await place_and_approve_an_order()


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        asyncio.run(main(directory))
