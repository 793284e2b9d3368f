"""A broker of our own, which tests and the soak may kill."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
USER, PASSWORD = "flowbridge", "loopback-only"
BROKERS = ["kafka", "amqp", "amqp1", "nats", "pulsar"]


class Unavailable(Exception):
    pass


class Sandbox:
    def __init__(self, name, directory, certificates=None):
        self.name = name
        self.directory = Path(directory)
        self.certificates = certificates
        self.url = None
        self._is_up = False

    def _run(self, command):
        tls = ["--tls", self.certificates] if self.certificates else []
        arguments = [
            sys.executable,
            ROOT / "scripts/brokers",
            command,
            self.name,
            "--dir",
            self.directory,
            *tls,
        ]
        result = subprocess.run(arguments, capture_output=True, text=True)
        if result.returncode == 3:
            raise Unavailable(result.stderr.strip())
        assert result.returncode == 0, result.stderr
        return result.stdout

    def up(self):
        if not self._is_up:
            self.url = self._run("up").strip().partition("=")[2]
            self._is_up = True

    def kill(self):
        self._is_up = False
        self._run("kill")

    def down(self):
        self._is_up = False
        self._run("down")

    async def restart(self):
        await asyncio.to_thread(self.kill)
        await asyncio.to_thread(self.up)

    def port(self, listener):
        return json.loads((self.directory / self.name / "state.json").read_text())["ports"][listener]
