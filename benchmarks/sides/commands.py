"""The command line, as a process."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.sides import Side
from flowbridge import Event, wire


class Sending(Side):
    @asynccontextmanager
    async def prepared(self):
        with TemporaryDirectory() as directory:
            self.file = Path(directory, "events.jsonl")
            with self.file.open("w") as file:
                for event in self.shape.events(Event):
                    print(wire.to_json(event), file=file)
            self.last = event
            await self.set_up()
            yield self.work

    async def set_up(self):
        pass

    async def work(self):
        await self.run("send", self.file)

    async def run(self, *arguments):
        settings = {"FLOWBRIDGE_URL": self.url, "FLOWBRIDGE_ADDRESS": self.address}
        command = [sys.executable, "-m", "flowbridge", *arguments]
        await asyncio.to_thread(
            subprocess.run, command, env=os.environ | settings, stdout=subprocess.DEVNULL, check=True
        )


class Tailing(Sending):
    async def set_up(self):
        await super().work()

    async def work(self):
        await self.run("tail", "flow-out", "--json", "--from-start", "--count", str(self.shape.count))


class Tracing(Tailing):
    async def work(self):
        await self.run("trace", self.last.id)
