"""Applies each event to a table and announces it, in one transaction. Tests kill it."""

import sys

from sqlalchemy import text

from flowbridge import Bridge, Event
from flowbridge.sql import Store, relay

url, address, database = sys.argv[1:]
relay._LEASE = 0.5
bridge = Bridge(
    url,
    service="ledger",
    lifecycle=False,
    concurrency=8,
    incoming={"flow-in": {"address": f"{address}-in"}},
    outgoing={"flow-out": {"address": f"{address}-out"}},
)
store = Store(bridge, database)


@bridge.on()
@store.inbox("apply").once
def apply(event, transaction):
    transaction.execute(text("insert into effects values (:number)"), {"number": event.data})
    store.publish(
        transaction, Event(type="applied", source="/ledger", subject=event.subject, data=event.data)
    )


bridge.blocking.start()
print("ready", flush=True)
bridge.blocking.run()
