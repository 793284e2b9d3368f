"""Installing, starting and killing a server on loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowbridge"
USER, PASSWORD = "flowbridge", "loopback-only"


def say(text):
    print(text, file=sys.stderr, flush=True)


def require(programs, advice):
    if not all(map(shutil.which, programs)):
        say(advice)
        sys.exit(3)


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout[-3000:]}")


@contextmanager
def installing(target):
    say(f"installing {target}")
    shutil.rmtree(target, ignore_errors=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    yield
    (target / ".complete").touch()


def from_conda_forge(package, version, cache=CACHE):
    prefix = cache / f"{package}-{version}"
    if not (prefix / ".complete").exists():
        installer = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), "micromamba")
        require([installer], f"{package} comes from conda-forge: install micromamba, mamba or conda")
        with installing(prefix):
            channel = ["--override-channels", "-c", "conda-forge"]
            run(installer, "create", "-qy", "-p", prefix, *channel, f"{package}={version}")
    return prefix


def free_ports(names):
    """Below the ephemeral range, so that no client takes one while its broker restarts."""
    ports = []
    for port in random.sample(range(20000, 30000), 200):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
    return dict(zip(names, ports, strict=False))


class Server:
    port_names = ()
    greeting = b""

    def __init__(self, home, certificates):
        self.home = home
        self.certificates = certificates
        self.state_file = home / "state.json"
        self.state = {"ports": free_ports(self.port_names), "pids": []}
        if self.state_file.exists():
            self.state = json.loads(self.state_file.read_text())
        self.ports = self.state["ports"]

    def spawn(self, *command, **options):
        with (self.home / "output.log").open("ab") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
            )
        self.state["pids"].append([process.pid, started(process.pid)])
        self.state_file.write_text(json.dumps(self.state))
        return process

    def running(self):
        """The start time tells our processes from later ones with the same id."""
        return [pid for pid, since in self.state["pids"] if since and started(pid) == since]

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.ports["plain"]), 2) as connection:
            connection.sendall(self.greeting)
            if self.certificates:
                socket.create_connection(("127.0.0.1", self.ports["tls"]), 2).close()
            return bool(connection.recv(1))
        return False

    def up(self):
        if self.running() and self.answers():
            return
        self.kill()
        self.home.mkdir(parents=True, exist_ok=True)
        process = self.start()
        deadline = time.monotonic() + 120
        while not self.answers():
            if process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                sys.exit(f"{self.home.name} did not start:\n{(self.home / 'output.log').read_text()[-3000:]}")
            time.sleep(0.2)

    def kill(self):
        for pid in self.running():
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        deadline = time.monotonic() + 30
        while self.running() and time.monotonic() < deadline:
            time.sleep(0.05)
        self.state["pids"] = []

    def down(self):
        self.kill()
        shutil.rmtree(self.home, ignore_errors=True)


def started(pid):
    """When a live process started, or "" if there is none."""
    status = subprocess.run(["ps", "-o", "stat=,lstart=", "-p", str(pid)], capture_output=True, text=True)
    state, _, since = status.stdout.strip().partition(" ")
    return "" if state.startswith("Z") else since.strip()
