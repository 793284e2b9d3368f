import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from servers.base import CACHE, PASSWORD, USER, Server, from_conda_forge, run

# PostgreSQL refuses to run as root, and nobody else can read root's home.
AS_USER = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


class Postgres(Server):
    port_names = ("plain",)

    @property
    def url(self):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.ports['plain']}/postgres"

    def program(self, name):
        cache = Path("/var/cache/flowbridge") if AS_USER else CACHE
        return from_conda_forge("postgresql", "18", cache) / "bin" / name

    def answers(self):
        return subprocess.run([self.program("pg_isready"), "-q", "-d", self.url]).returncode == 0

    def start(self):
        if "data" not in self.state:
            initdb = self.program("initdb")
            folder = Path(tempfile.mkdtemp(prefix="flowbridge-postgres-"))
            (folder / "password").write_text(PASSWORD)
            if AS_USER:
                shutil.chown(folder, AS_USER["user"])
            login = ["-U", USER, "--pwfile", folder / "password", "--auth", "scram-sha-256"]
            run(initdb, "-D", folder / "data", *login, "-E", "UTF8", "--no-locale", "--no-sync", **AS_USER)
            self.state["data"] = str(folder / "data")
        place = ["-h", "127.0.0.1", "-p", str(self.ports["plain"]), "-k", ""]
        return self.spawn(self.program("postgres"), "-D", self.state["data"], *place, **AS_USER)

    def kill(self):
        """Its children lead their own process groups, so it has to end them itself. SIGQUIT is its crash."""
        for pid in self.running():
            os.kill(pid, signal.SIGQUIT)
        deadline = time.monotonic() + 10
        while self.running() and time.monotonic() < deadline:
            time.sleep(0.05)
        super().kill()

    def down(self):
        super().down()
        if "data" in self.state:
            shutil.rmtree(Path(self.state["data"]).parent, ignore_errors=True)
