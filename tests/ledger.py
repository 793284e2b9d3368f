"""Publishes numbered events to worker processes while faults strike, then checks that none was lost.

Run as a module, it is one of those workers.
"""

import asyncio
import os
import random
import signal
import socket
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import monotonic

from flowbridge import DoNotRetry
from flowbridge.testing.contract import Site, collect, numbered, until
from tests.sandbox import ROOT

KEYS = 500
POISON_EVERY = 997


def cut_connections():
    """Breaks every TCP connection of this process, under the feet of its clients."""
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):
            connection = socket.socket(fileno=int(descriptor.name))
            try:
                if connection.family == socket.AF_INET:
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()


async def work(url, address, path, pause):
    bridge = Site(url).bridge(address=address, retry={"attempts": 50, "delay": 0.01})
    ledger = os.open(path, os.O_WRONLY | os.O_APPEND)  # appends put all workers' lines in one order

    @bridge.on()
    async def handle(event):
        await asyncio.sleep(random.uniform(0, float(pause)))
        if event.data % POISON_EVERY == 0:
            raise DoNotRetry("poison")
        if random.random() < 0.002:
            raise ConnectionError("injected")
        os.write(ledger, b"%d\n" % event.data)

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, cut_connections)
    await bridge.start()
    asyncio.get_running_loop().call_soon(lambda: print("ready", flush=True))  # once `run` has the signals
    await bridge.run()


class Trial:
    def __init__(self, sandbox, directory, *, pause=0.02, rate=2000, seed=1):
        self.sandbox = sandbox
        self.site = Site(sandbox.url)
        self.publisher = self.site.bridge(publish_timeout=180)
        self.workers = []
        self.confirmed = 0
        self.chance = random.Random(seed)
        self._pause, self._rate = pause, rate
        self._path = Path(directory) / "ledger"
        self._log = Path(directory) / "workers.log"
        self._deliveries = Counter()  # in the order of first deliveries
        self._unread = b""

    async def __aenter__(self):
        self._ledger = self._path.open("w+b", buffering=0)
        await self.publisher.start()
        await self.join()
        return self

    async def __aexit__(self, *_):
        while self.workers:
            await self._end(self.workers[0], signal.SIGKILL)
        await self.publisher.stop()
        self._ledger.close()

    @property
    def handled(self):
        *lines, self._unread = (self._unread + self._ledger.read()).split(b"\n")
        self._deliveries.update(map(int, lines))
        return len(self._deliveries)

    async def _publish(self, count):
        end = self.confirmed + count
        while self.confirmed < end:
            began, step = monotonic(), min(self._rate // 10, end - self.confirmed)
            await self.publisher.publish_many(numbered(step, keys=KEYS, start=self.confirmed))
            self.confirmed += step
            await asyncio.sleep(began + 0.1 - monotonic())

    async def strike(self, fault, events):
        """Publishes more events, and lets the fault strike while they are being published and handled."""
        await until(lambda: self.handled >= self.confirmed * (1 - 1 / POISON_EVERY) - events / 4, timeout=180)
        before, moment = self.handled, self.confirmed + events * self.chance.uniform(0.1, 0.4)
        publishing = asyncio.create_task(self._publish(events))
        await until(lambda: publishing.done() or (self.confirmed >= moment and self.handled > before), 180)
        await fault()
        await publishing

    async def join(self):
        arguments = [self.site.url, self.site.address, self._path, str(self._pause)]
        with self._log.open("ab") as log:
            worker = await asyncio.create_subprocess_exec(
                sys.executable,
                "-m",
                "tests.ledger",
                *arguments,
                cwd=ROOT,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        self.workers.append(worker)
        assert await asyncio.wait_for(worker.stdout.readline(), 60) == b"ready\n", self._log.read_text()[
            -2000:
        ]

    async def _end(self, worker, number):
        self.workers.remove(worker)
        with suppress(ProcessLookupError):
            worker.send_signal(number)
        await asyncio.wait_for(worker.communicate(), 60)
        return worker.returncode

    async def leave(self):
        """SIGTERM for the oldest worker, which on RabbitMQ is the active one."""
        assert await self._end(self.workers[0], signal.SIGTERM) == 0, self._log.read_text()[-2000:]
        if not self.workers:
            await self.join()

    async def kill_worker(self):
        assert await self._end(self.workers[0], signal.SIGKILL) == -signal.SIGKILL
        await self.join()

    async def restart_broker(self):
        await self.sandbox.restart()

    async def cut(self):
        cut_connections()
        for worker in self.workers:
            worker.send_signal(signal.SIGUSR1)

    async def check(self):
        """Fails unless each event was handled or dead-lettered, in order by key. Returns the duplicates."""
        poison = set(range(0, self.confirmed, POISON_EVERY))
        await until(lambda: self.handled >= self.confirmed - len(poison), timeout=180)
        async with dead_letters_of(self.site) as reader:
            letters = collect(reader)
            await until(lambda: len({letter.data for letter in letters}) >= len(poison), timeout=120)
        assert {letter.data for letter in letters} == poison
        assert set(self._deliveries) == set(range(self.confirmed)) - poison
        latest = {}
        for number in self._deliveries:
            assert number > latest.get(number % KEYS, -1), f"{number} came after {latest[number % KEYS]}"
            latest[number % KEYS] = number
        assert all(worker.returncode is None for worker in self.workers)
        return self._deliveries.total() + len(letters) - self.confirmed


def dead_letters_of(site):
    """A bridge whose `flow-in` is the dead-letter address of the site's first group."""
    address = f"{site.address}.first.dlq"
    table = {"address": address, "options": {"queue": address} if site.url.startswith("amqp:") else {}}
    return site.bridge("reader", incoming={"flow-in": table})


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
