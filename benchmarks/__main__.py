"""Runs the scenarios, side after side in each round, and prints their tables."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import asdict, replace

from benchmarks import report
from benchmarks.scenarios import SCENARIOS
from benchmarks.stage import GROUP, staged
from tests.sandbox import ROOT, Sandbox

PAGE = ROOT / "docs" / "performance.md"
ROUNDS = {"backlog": 1} | dict.fromkeys(
    ["inputs", "connectors", "engines", "outbox", "blocking", "features", "commands"], 3
)
IMPORTS = {
    "flowbridge": "import flowbridge; flowbridge.Bridge('kafka://localhost')",
    "FastStream + SDK": "import faststream.kafka as k, cloudevents.core.bindings.kafka; k.KafkaBroker()",
}


async def trial(scenario, side, url):
    shape = replace(scenario.shape, count=scenario.counts.get(side, scenario.shape.count))
    async with staged(url, shape, backlog=scenario.job == "consume") as address:
        arguments = [scenario.job, scenario.sides[side], url, address, GROUP, json.dumps(asdict(shape))]
        command = [sys.executable, "-m", "benchmarks.trial", *arguments]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{side} failed in {scenario.name}:\n{done.stderr[-3000:]}")
    return json.loads(re.search("RESULT (.*)", done.stdout)[1])


def time_import(program):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return {"ms": (time.perf_counter() - began) * 1e3}


def interleaved(sides, rounds, measure):
    runs = {side: [] for side in sides}
    for number in range(rounds):
        for side in reversed(sides) if number % 2 else sides:
            runs[side].append(measure(side))
    return runs


@contextmanager
def running(broker):
    """One broker at a time, so that the other takes no CPU."""
    with tempfile.TemporaryDirectory() as directory:
        if broker == "memory":
            yield "memory://"
            return
        sandbox = Sandbox(broker, directory)
        try:
            sandbox.up()
            yield sandbox.url
        finally:
            sandbox.down()


def measure(scenario, url, rounds):
    rounds = rounds or ROUNDS.get(scenario.table, 5)
    runs = interleaved(scenario.sides, rounds, lambda side: asyncio.run(trial(scenario, side, url)))
    print(report.rows(scenario.table, scenario.name, runs), file=sys.stderr, flush=True)
    return runs


def write(results):
    text = PAGE.read_text("utf-8")
    for table in report.tables(results):
        head = re.escape(table.partition("\n")[0])
        text = text.replace(re.search(rf"{head}\n(\|.*\n)*", text)[0], table)
    PAGE.write_text(text, "utf-8")
    if "throughput" in results:
        report.chart(results, PAGE.with_suffix(".png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for 'table: scenario'")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--write", action="store_true", help="put the figures into docs/performance.md")
    arguments = parser.parse_args()
    chosen = [each for each in SCENARIOS if re.search(arguments.only, f"{each.table}: {each.name}")]
    if arguments.write and {each.table for each in chosen} & {
        each.table for each in SCENARIOS if each not in chosen
    }:
        parser.error("--write needs whole tables, as in '^(engines|outbox):'")
    results = defaultdict(dict)
    for broker in dict.fromkeys(scenario.broker for scenario in chosen):
        with running(broker) as url:
            for scenario in (each for each in chosen if each.broker == broker):
                results[scenario.table][scenario.name] = measure(scenario, url, arguments.rounds)
    if re.search(arguments.only, "import"):
        results["import"]["Up to a Kafka client"] = interleaved(
            IMPORTS, 9, lambda side: time_import(IMPORTS[side])
        )
    print("", *report.tables(results), sep="\n")
    if arguments.write:
        write(results)


if __name__ == "__main__":
    main()
