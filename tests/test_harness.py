import asyncio
from contextlib import nullcontext

import pytest
from sqlalchemy import create_engine

from flowbridge import Bridge, Event
from flowbridge.sql import Store
from flowbridge.testing import Harness
from tests.sandbox import ROOT


@pytest.mark.parametrize("profile", ["memory", "kafka", "amqp"])
async def test_any_profile_runs_in_memory(flowbridge_harness, profile):
    harness = await flowbridge_harness(ROOT / "channels" / f"{profile}.toml")

    @harness.bridge.on("ping")
    async def reply(event):
        await asyncio.sleep(0.01)
        await harness.bridge.publish(Event(type="pong", source="/test", data=event.data))

    await harness.send(Event(type="ping", source="/test", data=7))
    assert [event.data for event in harness.published("pong")] == [7]


async def test_a_bridge_is_isolated_in_each_harness_and_handed_back():
    bridge = Bridge("kafka://127.0.0.1:1", options={"password_file": "absent"}, incoming={"flow-out": {}})
    hops = []

    @bridge.on()
    async def first(event):
        await bridge.publish(event)

    bridge.subscribe(hops.append, channel="flow-out")
    for run in (1, 2):
        async with Harness(bridge) as harness:
            await harness.send(Event(type="a", source="/test"))
            assert (len(harness.published()), len(hops)) == (1, run)
    assert bridge.settings.url == "kafka://127.0.0.1:1"


async def test_a_failed_wait_says_what_did_arrive(flowbridge_harness):
    harness = await flowbridge_harness(timeout=0.2)
    harness.bridge.subscribe(print, "known")
    await harness.bridge.publish(Event(type="order.rejected", source="/test"))
    await harness.send(Event(type="stray", source="/test"))
    assert (await harness.wait_for("order.*")).type == "order.rejected"
    with pytest.raises(AssertionError, match=r"(?s)order.approved.*order.rejected.*dead letters.*stray"):
        await harness.wait_for("order.approved")


async def test_the_outbox_is_waited_for_though_a_handler_holds_the_only_connection(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/db", pool_size=1, max_overflow=0, pool_timeout=5)
    bridge = Bridge()
    store = Store(bridge, engine)

    @bridge.on()
    async def reply(event):
        with engine.begin() as transaction:
            await asyncio.sleep(0.05)
            store.publish(transaction, Event(type="reply", source="/test"))

    async with Harness(bridge) as harness:
        await harness.send(Event(type="request", source="/test"))
        assert [event.type for event in harness.published()] == ["reply"]
    engine.dispose()


async def test_a_failed_wait_names_a_busy_service():
    bridge = Bridge()
    bridge.add_service(nullcontext, is_busy=lambda: "3 rows wait")
    async with Harness(bridge, timeout=0.05) as harness:
        with pytest.raises(AssertionError, match="a service is busy: 3 rows wait"):
            await harness.idle()
