"""Runs many events through many random faults on a real broker, and fails if one is lost or out of order."""

import argparse
import asyncio
import logging
import tempfile
from collections import Counter
from time import monotonic

from tests.ledger import Trial
from tests.sandbox import BROKERS, Sandbox


async def soak(sandbox, directory, events, faults, seed):
    began, struck = monotonic(), Counter()
    async with Trial(sandbox, directory, pause=0.002, rate=10_000, seed=seed) as trial:
        for left in range(faults, 0, -1):
            replicas = trial.join if len(trial.workers) < 3 else trial.leave
            fault = trial.chance.choice(
                [trial.kill_worker, trial.restart_broker, trial.cut, trial.leave, replicas]
            )
            await trial.strike(fault, (events - trial.confirmed) // left)
            struck[fault.__name__] += 1
            print(
                f"{monotonic() - began:5.0f} s {trial.confirmed:>9,} confirmed, after {fault.__name__}",
                flush=True,
            )
        duplicates = await trial.check()
    print(
        f"{sandbox.name}: {trial.confirmed:,} events, none lost or out of order, {duplicates:,} duplicates, "
        f"{monotonic() - began:.0f} s, faults: {dict(struck)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brokers", nargs="*", default=BROKERS)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)  # every fault is logged, at length
    for name in arguments.brokers:
        with tempfile.TemporaryDirectory() as directory:
            sandbox = Sandbox(name, directory)
            try:
                sandbox.up()
                asyncio.run(soak(sandbox, directory, arguments.events, arguments.faults, arguments.seed))
            finally:
                sandbox.down()


if __name__ == "__main__":
    main()
