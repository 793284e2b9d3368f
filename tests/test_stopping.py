import asyncio

import pytest

from flowbridge import Bridge, Event, FlowbridgeError, NotRunning
from flowbridge.testing.contract import Site, collect, numbered, numbers, until


async def rest_of(site, count):
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await until(lambda: len(received) >= count)
    return received


async def test_cancellation_finishes_what_runs_and_leaves_the_rest(site):
    bridge, started, gate = site.bridge(), asyncio.Event(), asyncio.Event()
    finished = []

    @bridge.on()
    async def slow(event):
        started.set()
        await gate.wait()
        await bridge.publish(event.replace(id="reply", data=100))
        finished.append(event.data)

    await site.publish(numbered(5, keys=1))
    worker = asyncio.create_task(bridge.run())
    await started.wait()
    worker.cancel()
    await until(lambda: not bridge.health().incoming["flow-in"].consuming)
    gate.set()
    with pytest.raises(asyncio.CancelledError):
        await worker
    assert finished == [0]
    assert [event.data for event in await rest_of(site, 5)] == [1, 2, 3, 4, 100]


async def test_a_handler_that_outlasts_the_stop_is_cancelled_and_its_event_kept(site):
    bridge, started = site.bridge(stop_timeout=0.05, retry={"attempts": 1}), asyncio.Event()

    @bridge.on()
    async def hang(_):
        started.set()
        await asyncio.Event().wait()

    async with bridge:
        await bridge.publish_many(numbered(2, keys=1))
        await started.wait()
    assert numbers(await rest_of(site, 2)) == [0, 1]


async def test_a_stop_leaves_no_task_behind_and_the_bridge_can_start_again(site):
    before = asyncio.all_tasks()
    bridge = site.bridge()
    received = collect(bridge)
    for n in range(2):
        async with bridge:
            with pytest.raises(FlowbridgeError, match="already running"):
                await bridge.start()
            await bridge.publish_many(numbered(1, start=n))
            await until(lambda n=n: len(received) > n)
            assert bridge.health().ok
        assert not bridge.health().ok
    await until(lambda: asyncio.all_tasks() == before, timeout=2)
    assert numbers(received) == [0, 1]


async def test_a_handler_may_stop_the_bridge():
    site = Site("memory://")
    bridge, finished = site.bridge(), []

    @bridge.on()
    async def stop(event):
        await asyncio.create_task(bridge.stop())
        finished.append(event.data)

    await site.publish(numbered(1))
    await bridge.run()
    assert finished == [0]


async def test_an_own_source_learns_that_its_event_was_not_handled():
    bridge = Bridge(retry={"delay": 60, "max_delay": 60})
    bridge.subscribe(lambda _: 1 / 0)
    async with bridge:
        delivering = asyncio.create_task(bridge.deliver(Event(type="a", source="/s")))
        await until(lambda: bridge.health().incoming["flow-in"].retried)
    with pytest.raises(NotRunning, match="stopped before"):
        await delivering
