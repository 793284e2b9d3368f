"""A peer in a process of its own, which takes orders and gives reports as lines of JSON.

An event is described by its `attributes`, and by `json`, `text` or `base64` if it has data.

| Order                      | What the peer does                                       |
| an event, with a `mode`    | sends it to the address in PEER_OUT                      |
| `approve`, an order number | starts a workflow that asks for approval (Quarkus alone) |

| Report                     | When                                                     |
| an event                   | it came from the address in PEER_IN                      |
| `refused`, the cause       | the peer's library could not read a message              |
| `resumed`, an order number | a workflow got its answer                                |
"""

import json
import os
import subprocess
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from yarl import URL


class Peer:
    def __init__(self, command, url, inbox, outbox, log):
        broker = URL(url)
        environment = {
            "PEER_HOST": broker.host,
            "PEER_PORT": str(broker.port),
            "PEER_USER": broker.user or "",
            "PEER_PASSWORD": broker.password or "",
            "PEER_IN": inbox,
            "PEER_OUT": outbox,
        }
        self._log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self._reports = SimpleQueue()
        threading.Thread(target=self._read_reports, daemon=True).start()

    def _read_reports(self):
        with self._process.stdout as lines:
            for line in lines:
                self._reports.put(line)

    def order(self, **order):
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        self._process.stdin.flush()

    def report(self):
        return json.loads(self.wait_on(self._reports))

    def logged(self):
        return self._log.read_text(errors="replace")

    def wait_on(self, queue, timeout=60):
        """The next item of a queue that this peer is expected to fill."""
        for _ in range(timeout):
            with suppress(Empty):
                return queue.get(timeout=1)
            if self._process.poll() is not None:
                raise RuntimeError(f"the peer has ended. Its log ends:\n{self.logged()[-3000:]}")
        raise TimeoutError(
            f"nothing came from the peer in {timeout} s. Its log ends:\n{self.logged()[-3000:]}"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
