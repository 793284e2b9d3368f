"""One measurement of one side, in a process of its own."""

import asyncio
import gc
import json
import re
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from cloudevents.core.bindings import kafka
from cloudevents.core.v1.event import CloudEvent

from benchmarks.workload import Shape, Tally


def prepared(items):
    """Made before the clock starts, and hidden from the collector, whose passes they would slow."""
    items = list(items)
    gc.freeze()
    return items


@contextmanager
def timed(count):
    result, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield result
    result["cpu_us"] = (time.process_time() - cpu) / count * 1e6
    result["rate"] = count / (time.perf_counter() - wall)


async def publish_many(side, tasks=None):
    events = prepared(side.shape.events(side.make))
    async with side.publishing():
        await side.publish_many(events[:10])
        with timed(len(events)) as result:
            await (side.publish_from(tasks, events) if tasks else side.publish_many(events))
    return result


async def publish_from_256_tasks(side):
    return await publish_many(side, 256)


async def publish_from_16(side):
    return await publish_many(side, 16)


async def publish_one_by_one(side):
    return await publish_many(side, 1)


async def consume(side):
    """CPU counts from connecting to the last commit. The rate leaves out the wait to join the group."""
    tally = Tally(side.shape)
    with timed(side.shape.count) as result:
        async with side.consuming(tally.handler):
            await tally.done.wait()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result | {
        "rate": side.shape.count / (tally.last - tally.first),
        "peak_mb": int(peak[1]) * 1024 / 1e6,
    }


async def end_to_end(side):
    events, tally = prepared(side.shape.events(side.make)), Tally(side.shape)
    async with side.consuming(tally.handler), side.publishing():
        with timed(len(events)) as result:
            await side.publish_many(events)
            await tally.done.wait()
    return result


async def latency(side):
    """Publishes 500 events a second, whether or not the earlier ones are confirmed."""
    events, sent, delays = prepared(side.shape.events(side.make)), {}, asyncio.Queue()

    async def arrived(event):
        delays.put_nowait(time.perf_counter() - sent[event.get_data()["number"]])

    async def publish(number):
        await side.publish(events[number])

    async with side.consuming(arrived), side.publishing(), asyncio.TaskGroup() as tasks:
        sent[0] = time.perf_counter()
        await publish(0)
        await delays.get()
        began = time.perf_counter()
        for number in range(1, len(events)):
            sent[number] = began + number / 500  # when it was due, so that a stalled loop counts
            await asyncio.sleep(sent[number] - time.perf_counter())
            tasks.create_task(publish(number))
        measured = [await delays.get() for _ in events[1:]][250:]
    percentiles = statistics.quantiles(measured, n=100)
    return {"p50_ms": percentiles[49] * 1e3, "p99_ms": percentiles[98] * 1e3}


async def own_job(side):
    """The side says what it does, as it has no peer with the same interface."""
    async with side.prepared() as work:
        with timed(side.shape.count) as result:
            await work()
    return result


async def encode(side):
    events = prepared(side.shape.events(side.make))
    with timed(len(events)) as result:
        for event in events:
            side.encode(event)
    return result


async def decode(side):
    messages = map(kafka.to_binary_event, side.shape.events(CloudEvent))
    records = prepared((tuple(each.headers.items()), each.key.encode(), each.value) for each in messages)
    with timed(len(records)) as result:
        for record in records:
            side.decode(*record).get_data()
    return result


if __name__ == "__main__":
    job, side, *place, shape = sys.argv[1:]
    side = resolve_name(f"benchmarks.sides.{side}")(*place, Shape(**json.loads(shape)))
    print("RESULT", json.dumps(asyncio.run(globals()[job](side))))
