"""Installing, starting and killing a server on loopback."""

import fcntl
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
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


def installed(target, install):
    """Calls `install` unless that was done. Maven's and conda's caches take one writer at a time."""
    if not (target / ".complete").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (target / ".complete").exists():
                say(f"installing {target}")
                shutil.rmtree(target, ignore_errors=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                install(target)
                (target / ".complete").touch()
    return target


def from_conda_forge(package, version, cache=CACHE):
    def install(prefix):
        installer = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), "micromamba")
        require([installer], f"{package} comes from conda-forge: install micromamba, mamba or conda")
        channel = ["--override-channels", "-c", "conda-forge"]
        run(installer, "create", "-qy", "-p", prefix, *channel, f"{package}={version}")

    return installed(cache / f"{package}-{version}", install)


def require_java():
    advice = "This server needs Java 17 or later and Maven: apt-get install openjdk-17-jre-headless maven"
    require(["java", "mvn"], advice)
    version = subprocess.run(["java", "--version"], capture_output=True, text=True).stdout.split()
    if len(version) < 2 or int(version[1].split(".")[0].split("-")[0]) < 17:
        say(advice)
        sys.exit(3)


def from_maven(name, artifacts, more_xml=""):
    """A folder with the jars of some `group:artifact:version`s, and all that they need."""
    coordinates = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
    dependencies = "".join(f"<dependency>{coordinates(*each.split(':'))}</dependency>" for each in artifacts)

    def install(jars):
        require_java()
        with tempfile.TemporaryDirectory() as project:
            Path(project, "pom.xml").write_text(
                f"<project><modelVersion>4.0.0</modelVersion>{coordinates('local', 'broker', '1')}"
                f"<dependencies>{dependencies}</dependencies>{more_xml}</project>"
            )
            run("mvn", "-q", "-B", "dependency:copy-dependencies", f"-DoutputDirectory={jars}", cwd=project)

    return installed(CACHE / name, install)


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
