"""The events of a trial, and what its handlers do with them."""

import asyncio
import random
import threading
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    count: int
    keys: int = 1000
    padding: int = 0
    """Bytes of order lines, or of binary data, beyond the usual 350."""
    binary: bool = False
    mode: str = "binary"
    extensions: int = 0
    types: int = 1
    sdk_events: bool = False
    handler: str = "async"
    """Or "def", "wait" for one that waits 5 ms, or "churn" for 10,000 that come and go."""

    def type_of(self, number):
        return f"com.acme.order.placed.v{number % self.types}"

    def events(self, make):
        chance = random.Random(1)
        keys = [f"order-{chance.getrandbits(48):012x}" for _ in range(min(self.keys, self.count))]
        lines = [
            {"sku": f"SKU-{n:05}", "quantity": n % 9, "price": n / 4} for n in range(3 + self.padding // 47)
        ]
        blob = chance.randbytes(350 + self.padding)
        for number in range(self.count):
            attributes = {
                "type": self.type_of(number),
                "source": "/shop/checkout",
                "partitionkey": keys[number % len(keys)],
                "datacontenttype": "application/octet-stream" if self.binary else "application/json",
                **{f"extension{n}": f"value-{n}" for n in range(self.extensions)},
            }
            yield make(attributes, blob if self.binary else _order(number, lines))


def _order(number, lines):
    return {
        "number": number,
        "customer": {"id": f"customer-{number % 977:06}", "tier": "standard", "country": "NL"},
        "lines": lines,
        "currency": "EUR",
        "total": 45.48,
        "status": "placed",
        "note": "Leave the parcel at the side door if nobody answers the bell.",
        "gift": False,
    }


class Tally:
    """The handlers of every side. Each reads the data, and the last one ends the trial."""

    def __init__(self, shape):
        self.done = asyncio.Event()
        self.first = self.last = None
        self._left = shape.count
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self.handler = {"def": self.handle_in_thread, "wait": self.wait}.get(shape.handler, self.handle)

    def _count(self, event):
        assert event.get_data()
        if self.first is None:
            self.first = time.perf_counter()
        self._left -= 1
        if not self._left:
            self.last = time.perf_counter()
            self._loop.call_soon_threadsafe(self.done.set)

    async def handle(self, event):
        self._count(event)

    async def wait(self, event):
        await asyncio.sleep(0.005)
        self._count(event)

    def handle_in_thread(self, event):
        with self._lock:
            self._count(event)
