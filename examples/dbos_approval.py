"""The order approval on DBOS, with SQLite.

python examples/dbos_approval.py [channels/kafka.toml]
"""

import asyncio
from tempfile import TemporaryDirectory

from dbos import DBOS
from shop import APPROVED, CONFIRMED, PLACED, REQUESTED, place_and_approve_an_order, profile

from flowbridge import Bridge, Event
from flowbridge.engines.dbos import DBOSEngine, emit_async, receive_async

bridge = Bridge.from_file(profile())
engine = DBOSEngine(bridge)


@engine.workflow(start=PLACED, signals=APPROVED, key="subject")
async def approval(placed: Event) -> None:
    await emit_async(REQUESTED, placed.data)
    approved = await receive_async(APPROVED, timeout=7 * 24 * 3600)
    await emit_async(CONFIRMED, placed.data | approved.data)


async def main(database: str) -> None:
    # Without a version of your own, any edit to a workflow leaves its waiting instances behind.
    config = {"name": "orders", "application_version": "1", "system_database_url": database}
    DBOS(config=config | {"log_level": "WARNING"})
    DBOS.launch()
    async with bridge:
        await place_and_approve_an_order()


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        asyncio.run(main(f"sqlite:///{directory}/dbos.db"))
        DBOS.destroy(workflow_completion_timeout_sec=5)
