"""Point-to-point, publish-subscribe and datatype channels.

python examples/channel_types.py [channels/kafka.toml]
"""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from decimal import Decimal
from uuid import uuid4

from pydantic import BaseModel
from shop import profile

from flowbridge import Bridge, Event, InvalidEvent

INVOICE = "com.acme.invoice.issued"
INVOICES = {"invoices": {"types": [INVOICE]}}  # a datatype channel


class Invoice(BaseModel):
    batch: str
    total: Decimal


async def main() -> None:
    batch, handled = uuid4().hex, asyncio.Queue[str]()

    def replica_of(service: str) -> Bridge:
        bridge = Bridge.from_file(profile(), service=service, incoming=INVOICES)

        @bridge.on(channel="invoices")
        async def handle(event: Event[Invoice]) -> None:
            if event.data.batch == batch:  # a real broker may still hold the events of earlier runs
                handled.put_nowait(service)

        return bridge

    # Replicas of one service share the events: point-to-point. Each service gets all: publish-subscribe.
    readers = [replica_of("collections"), replica_of("collections"), replica_of("archive")]
    billing = Bridge.from_file(
        profile(), outgoing=INVOICES, routes=[{"type": "com.acme.invoice.*", "channel": "invoices"}]
    )
    async with AsyncExitStack() as running, asyncio.timeout(60):
        for bridge in (billing, *readers):
            await running.enter_async_context(bridge)
        invoices = (Invoice(batch=batch, total=Decimal(number)) for number in range(10))
        await billing.publish_many(Event(type=INVOICE, source="/billing", data=each) for each in invoices)
        counts = Counter([await handled.get() for _ in range(20)])
        try:
            await billing.publish(Event(type="com.acme.invoice.drafted", source="/billing"))
        except InvalidEvent as refusal:
            print(refusal)
        else:
            raise AssertionError("a stray was published")
    assert counts == {"collections": 10, "archive": 10}, counts
    print("two replicas of collections shared 10 invoices, and archive got all 10")


if __name__ == "__main__":
    asyncio.run(main())
