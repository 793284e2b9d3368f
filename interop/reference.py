"""Measures SmallRye's events per CPU second on Kafka, with the events of `make bench`.

The CPU time is the whole JVM's. The first rounds let the JIT compiler finish, and do not count.
"""

import argparse
import asyncio
import json
from itertools import pairwise
from pathlib import Path
from statistics import harmonic_mean
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.workload import Shape
from flowbridge import Bridge, Event
from flowbridge.event.attributes import canonical
from interop.brokers import running
from interop.peers import Peer
from interop.programs import quarkus

DISTINCT_EVENTS = 10_000
CHANNELS = {"publish": "outgoing.load-out", "consume": "incoming.load-in"}


def describe(attributes, data):
    complete = Event(attributes, data).get_attributes()
    return json.dumps(
        {"attributes": {name: canonical(name, complete[name]) for name in complete}, "json": data}
    )


async def create_topic(url, topic):
    async with Bridge(url, address=topic, lifecycle=False):
        pass


def clocks_after_each_round(channel, url, topic, events, plan):
    command = quarkus(
        "reference",
        f"-Dmp.messaging.{channel}.enabled=true",
        f"-Dload.events={events}",
        f"-Dload.rounds={plan.warm_up + plan.rounds}",
        f"-Dload.round-size={plan.events}",
    )
    with Peer(command, url, topic, topic, events.with_name("log")) as peer:
        return [peer.report() for _ in range(plan.warm_up + plan.rounds)]


def rates(clocks, clock, events):
    return [events / (after[clock] - before[clock]) for before, after in pairwise(clocks)]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m interop.reference", description=__doc__)
    parser.add_argument("--events", type=positive, default=100_000, help="in a round")
    parser.add_argument("--warm-up", type=positive, default=7, help="rounds that do not count")
    parser.add_argument("--rounds", type=positive, default=4, help="rounds that count")
    plan = parser.parse_args()

    topic = f"reference-{uuid4().hex[:12]}"
    with running("kafka") as url, TemporaryDirectory() as directory:
        events = Path(directory, "events.jsonl")
        events.write_text("\n".join(Shape(DISTINCT_EVENTS).events(describe)))
        asyncio.run(create_topic(url, topic))
        for name, channel in CHANNELS.items():
            clocks = clocks_after_each_round(channel, url, topic, events, plan)[plan.warm_up - 1 :]
            by_cpu, by_wall = rates(clocks, "cpu", plan.events), rates(clocks, "wall", plan.events)
            rounds = ", ".join(f"{rate:.0f}" for rate in by_cpu)
            print(f"{name}: {harmonic_mean(by_cpu):,.0f} events per CPU second (by round: {rounds})")
            print(f"{name}: {harmonic_mean(by_wall):,.0f} events per second", flush=True)


if __name__ == "__main__":
    main()
