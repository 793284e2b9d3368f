"""Takes JSON and Avro messages from systems that send no CloudEvents, into one typed handler.

[REGISTRY_URL=http://localhost:8081] python examples/plain_and_avro.py [channels/kafka.toml]
"""

import asyncio
import os
from uuid import uuid4

from pydantic import BaseModel
from shop import profile

from flowbridge import Bridge, Event
from flowbridge.avro import Avro

COUNTED = "com.acme.stock.counted"
AVRO = "application/avro"
SCHEMA = {
    "type": "record",
    "name": "com.acme.StockCount",
    "fields": [{"name": "sku", "type": "string"}, {"name": "quantity", "type": "int"}],
}


class StockCount(BaseModel):
    sku: str
    quantity: int


bridge = Bridge.from_file(
    profile(),
    incoming={
        "erp": {"plain": {"type": COUNTED, "source": "/erp"}},
        "warehouse": {"plain": {"type": COUNTED, "source": "/warehouse", "datacontenttype": AVRO}},
    },
    # These two stand in for the other systems: they send the data alone.
    outgoing={"erp": {"mode": "plain"}, "warehouse": {"mode": "plain"}},
)
Avro(bridge, os.environ.get("REGISTRY_URL", "mock://"), schemas={COUNTED: SCHEMA})
count = StockCount(sku=uuid4().hex[:8], quantity=12)
sources = asyncio.Queue[str]()


@bridge.on(COUNTED, channel="erp")
@bridge.on(COUNTED, channel="warehouse")
async def counted(event: Event[StockCount]) -> None:
    if event.data == count:
        print(f"{event.source:<11} {event.body!r:<42} {event.data!r}")
        sources.put_nowait(event.source)


async def main() -> None:
    async with bridge, asyncio.timeout(60):
        await bridge.publish(Event(type=COUNTED, source="/-", data=count), channel="erp")
        await bridge.publish(
            Event(type=COUNTED, source="/-", data=count, datacontenttype=AVRO), channel="warehouse"
        )
        assert {await sources.get(), await sources.get()} == {"/erp", "/warehouse"}
    print("both arrived as the same model")


if __name__ == "__main__":
    asyncio.run(main())
