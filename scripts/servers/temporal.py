import subprocess

from servers.base import Server, from_conda_forge


class Temporal(Server):
    port_names = ("plain",)

    @property
    def url(self):
        return f"127.0.0.1:{self.ports['plain']}"

    def program(self):
        return from_conda_forge("temporalio-cli", "1") / "bin" / "temporal"

    def answers(self):
        command = [self.program(), "workflow", "count", "--address", self.url]
        return subprocess.run(command, capture_output=True).returncode == 0

    def start(self):
        place = ["--ip", "127.0.0.1", "--port", str(self.ports["plain"])]
        return self.spawn(self.program(), "server", "start-dev", "--headless", "--log-level", "error", *place)
