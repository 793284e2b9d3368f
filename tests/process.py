"""A program under test, in a process of its own."""

import subprocess
import sys
import time

from tests.sandbox import ROOT


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout:g} s"
        time.sleep(0.01)
    return result


class Process:
    """It runs a module that prints `ready`."""

    def __init__(self, module, log):
        self._module = module
        self._log = log
        self._child = None

    def start(self, *arguments):
        with self._log.open("ab") as log:
            command = [sys.executable, "-m", self._module, *map(str, arguments)]
            self._child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log)
        assert self._child.stdout.readline() == b"ready\n", self._log.read_text()[-3000:]

    @property
    def has_ended(self):
        return self._child.poll() is not None

    def kill(self):
        if self._child:
            self._child.kill()
            self._child.communicate()
