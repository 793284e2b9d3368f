import asyncio

from flowbridge import Event
from flowbridge.testing.contract import numbered, until


def inbox(bridge):
    return bridge.health().incoming["flow-in"]


async def test_a_stuck_key_with_a_backlog_does_not_stall_the_others(site):
    bridge, gate = site.bridge(), asyncio.Event()
    stuck, others = [], []

    @bridge.on()
    async def handle(event):
        if event.subject == "stuck":
            await gate.wait()
        (stuck if event.subject == "stuck" else others).append(event.data)

    async with bridge:
        await bridge.publish_many(event.replace(subject="stuck") for event in numbered(3000))
        await bridge.publish_many(numbered(12_000, keys=100))
        await until(lambda: len(others) == 12_000)
        assert inbox(bridge).in_flight == 3000
        gate.set()
        await until(lambda: len(stuck) == 3000)
    assert stuck == list(range(3000))


async def test_large_events_are_limited_by_bytes(site):
    bridge, gate = site.bridge(max_in_flight_bytes=1_000_000), asyncio.Event()
    handled = []

    @bridge.on()
    async def wait(event):
        await gate.wait()
        handled.append(event.id)

    events = [Event(type="big", source="/test", subject="one", data=bytes(200_000)) for _ in range(150)]
    async with bridge:
        await bridge.publish_many(events)
        await until(lambda: inbox(bridge).in_flight >= 3)
        await asyncio.sleep(0.5)  # time for too many to arrive
        assert inbox(bridge).in_flight <= 25
        gate.set()
        await until(lambda: len(handled) == 150)
    assert handled == [event.id for event in events]
