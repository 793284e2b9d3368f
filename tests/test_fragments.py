"""Runs the manual's fragments of code, each with the names that its page takes for granted."""

import ast
import asyncio
import inspect
import json
import re
import shlex
import tomllib
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from dbos import DBOS
from fastapi import FastAPI
from faststream.kafka import KafkaBroker
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from pydantic import BaseModel
from temporalio.client import Client
from temporalio.worker import Worker

from flowbridge import Bridge, Event, wire
from flowbridge.cli import main
from flowbridge.testing import Harness
from flowbridge.testing.contract import collect, until
from tests.engines.temporal_workflows import Relay
from tests.sandbox import ROOT

PLACED = Event(type="order.placed", source="/shop", subject="42", data={"total": 2000})
APPROVED = PLACED.replace(type="order.approved", id="2", data={"by": "finance"})


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


async def run(code, **names):
    names |= {"Event": Event, "wire": wire, "__name__": __name__}
    result = eval(compile(code, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        await result
    return names


def test_publishing_without_asyncio():
    bridge = Bridge()
    published = []
    bridge.add_decorator(lambda event: published.append(event) or event)
    [code] = blocks("usage.md", "python")
    exec(code, {"bridge": bridge, "event": PLACED})
    assert published == [PLACED]


async def test_a_route_and_a_wrapper():
    bridge = Bridge(outgoing={"review": {}}, incoming={"erp": {}})
    await run("\n".join(blocks("channels.md", "python")), bridge=bridge)
    bridge.subscribe(bridge.publish, channel="erp")
    async with Harness(bridge) as harness:
        await bridge.publish(PLACED)
        await harness.send(wire.Message(body=b"counted;12"), channel="erp")
    assert harness.published(channel="review") == [PLACED]
    assert harness.published("com.acme.erp.counted")[0].data == "12"


async def test_a_typed_handler_and_avro(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fields = [{"name": name, "type": "string"} for name in ("order", "total")]
    (tmp_path / "order.avsc").write_text(json.dumps({"type": "record", "name": "Order", "fields": fields}))
    typed, avro = blocks("payloads.md", "python")
    setting_up, _, publishing = avro.replace("http://localhost:8081", "mock://").rpartition("\n\n")
    bridge = Bridge(address="both")
    await run(typed + setting_up, bridge=bridge, BaseModel=BaseModel, UUID=UUID, Decimal=Decimal)
    async with Harness(bridge) as harness:
        await run(publishing, bridge=bridge, order={"order": str(uuid4()), "total": "12.50"})
        await harness.idle()
    assert capsys.readouterr().out == "12.50\n"


async def test_hosting_and_telemetry():
    bridge, app, broker = Bridge(), FastAPI(), KafkaBroker()
    await run("\n".join(blocks("operating.md", "python")), bridge=bridge, app=app, broker=broker)
    assert {"/livez", "/readyz"} <= {route.path for route in app.routes}
    assert (len(broker.subscribers), bridge.is_observed) == (1, True)


async def test_an_engine_wired_to_a_service():
    url = f"memory://{uuid4().hex}"
    orders, payments = (Bridge(url, **tomllib.loads(text)) for text in blocks("engines.md", "toml"))
    replies = collect(orders)

    @payments.on("payment.requested")
    async def capture(_):
        await payments.publish(Event(type="payment.captured", source="/payments"))

    async with orders, payments:
        await orders.publish(Event(type="payment.requested", source="/orders", flowinstanceid="order:42"))
        await until(lambda: replies)
    assert replies[0].get_extension("flowinstanceid") == "order:42"


async def test_the_workflow_on_dbos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bridge = Bridge()
    try:
        await run(blocks("engines.md", "python")[0], bridge=bridge)
        async with Harness(bridge, timeout=30) as harness:
            await harness.send(PLACED, APPROVED)
            assert (await harness.wait_for("order.confirmed")).data == {"total": 2000, "by": "finance"}
            await harness.wait_for("*.workflow.completed.v1")
    finally:
        await asyncio.to_thread(DBOS.destroy, destroy_registry=True)


async def test_the_worker_on_temporal(url_of):
    bridge, client = Bridge(), await Client.connect(url_of("temporal"))
    code = blocks("engines.md", "python")[1]
    names = await run(code, bridge=bridge, client=client, Worker=Worker, Approval=Relay)
    async with Harness(bridge, timeout=30) as harness, names["worker"]:
        await harness.send(PLACED.replace(subject=uuid4().hex))
        await harness.wait_for("*.workflow.started.v1")
    assert names["engine"].outcomes == {"started": 1}


async def test_the_graph_on_langgraph():
    node, _, attaching = blocks("engines.md", "python")[2].rpartition("\n\n")
    names = await run(node, bridge=Bridge(), checkpointer=InMemorySaver())
    graph = StateGraph(dict).add_node(names["ask"]).add_edge(START, "ask").compile()
    await run(attaching, **names, graph=graph)
    async with Harness(names["bridge"], timeout=30) as harness:
        await harness.send(PLACED, APPROVED)
    assert harness.published("order.approval-requested")[0].data == PLACED.data
    assert harness.published("*.workflow.completed.v1")


def test_the_settings_for_a_peer():
    [text] = blocks("interop.md", "toml")
    assert Bridge(**tomllib.loads(text)).settings.incoming_channels()["flow-in"].address == "flow-out"


@pytest.mark.parametrize("line", "".join(blocks("command-line.md", "sh")).splitlines())
def test_each_command_line_is_understood(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.jsonl").touch()
    command, (_, *words) = main, shlex.split(line.partition(" > ")[0])
    while hasattr(command, "get_command"):
        command = command.get_command(None, words.pop(0))
    with command.make_context("flowbridge", words) as context:
        assert context.params
