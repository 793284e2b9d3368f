"""A saga on DBOS books a car, a hotel and a flight, and undoes them in reverse order if one fails.

python examples/travel_saga.py [channels/kafka.toml [folder]]

With a real broker and a folder for its databases, you can kill it at any moment and run it again.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from dbos import DBOS
from shop import profile
from sqlalchemy import Column, Connection, Integer, MetaData, Table, Text, insert, select

from flowbridge import Bridge, Event
from flowbridge.engines.dbos import DBOSEngine, emit, receive
from flowbridge.sql import Store

TRIP = "com.acme.trip"
ITEMS = ["car", "hotel", "flight"]
UNDONE = ["cancel hotel", "cancel car", "abandoned"]
EXPECTED = {
    "available": ["book car", "book hotel", "book flight", "confirmed"],
    "sold-out": ["book car", "book hotel", "refuse flight", *UNDONE],
    "silent": ["book car", "book hotel", "book flight", "cancel flight", *UNDONE],
}

agency = Bridge.from_file(profile(), service="agency")
engine = DBOSEngine(agency)


@engine.workflow(start=f"{TRIP}.requested", signals=f"{TRIP}.reply.*", key="subject")
def trip(requested: Event) -> None:
    def command(verb: str, item: str) -> None:
        emit(f"{TRIP}.command.{verb}", requested.data | {"item": item}, subject=requested.subject)

    to_undo = []
    for item in ITEMS:
        command("book", item)
        try:
            reply = receive(f"{TRIP}.reply.{item}.*", timeout=requested.data["patience"][item])
        except TimeoutError:
            to_undo.append(item)  # only its reply may be missing
            break
        if reply.type.endswith(".refused"):
            break
        to_undo.append(item)
    else:
        return emit(f"{TRIP}.outcome.confirmed", subject=requested.subject)
    for item in reversed(to_undo):
        command("cancel", item)
        receive(f"{TRIP}.reply.{item}.cancelled")
    emit(f"{TRIP}.outcome.abandoned", subject=requested.subject)


ledger = Table(
    "ledger",
    MetaData(),
    Column("id", Integer, primary_key=True),
    Column("trip", Text),
    Column("entry", Text),
)


def suppliers(directory: Path) -> tuple[Bridge, Store]:
    """They get each command at least once. The inbox makes that exactly once, with its reply."""
    bridge = Bridge.from_file(
        profile(), service="suppliers", incoming={"flow-out": {}}, outgoing={"flow-in": {}}
    )
    store = Store(bridge, f"sqlite:///{directory}/suppliers.db")
    ledger.create(store.engine, checkfirst=True)

    @bridge.on(f"{TRIP}.command.*", channel="flow-out")
    @store.inbox("commands").once
    def obey(command: Event, transaction: Connection) -> None:
        verb, item = command.type.rpartition(".")[2], command.data["item"]
        trouble = command.data["flight"] if (verb, item) == ("book", "flight") else None
        verb = "refuse" if trouble == "sold-out" else verb
        transaction.execute(insert(ledger), {"trip": command.subject, "entry": f"{verb} {item}"})
        if trouble != "silent":
            answer = {"book": "booked", "refuse": "refused", "cancel": "cancelled"}[verb]
            reply = Event(type=f"{TRIP}.reply.{item}.{answer}", source=f"/suppliers/{item}")
            store.publish(transaction, reply, channel="flow-in")

    @bridge.on(f"{TRIP}.outcome.*", channel="flow-out")
    @store.inbox("outcomes").once
    def note(outcome: Event, transaction: Connection) -> None:
        transaction.execute(
            insert(ledger), {"trip": outcome.subject, "entry": outcome.type.rpartition(".")[2]}
        )

    return bridge, store


def follow(store: Store, trips: dict[str, str]) -> dict[str, list[str]]:
    """Prints the ledger as it grows, until every trip has its outcome."""
    entries: dict[str, list[str]] = {case: [] for case in trips.values()}
    last, deadline = 0, time.monotonic() + 120
    while not all({"confirmed", "abandoned"} & set(each) for each in entries.values()):
        assert time.monotonic() < deadline, entries
        time.sleep(0.02)
        with store.begin() as transaction:
            query = select(ledger).where(ledger.c.id > last, ledger.c.trip.in_(trips)).order_by(ledger.c.id)
            for row in transaction.execute(query):
                last = row.id
                entries[trips[row.trip]].append(row.entry)
                print(f"{trips[row.trip]:<10} {row.entry}", flush=True)
    return entries


def main(directory: Path) -> None:
    bridge, store = suppliers(directory)
    DBOS(
        config={
            "name": "agency",
            "system_database_url": f"sqlite:///{directory}/agency.db",
            "notification_listener_polling_interval_sec": 0.05,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    trips = {f"{directory.name}-{case}": case for case in EXPECTED}
    with agency.blocking, bridge.blocking:
        for name, case in trips.items():
            data = {
                "flight": case,
                "patience": dict.fromkeys(ITEMS, 600) | ({"flight": 1} if case == "silent" else {}),
            }
            requested = Event(
                type=f"{TRIP}.requested", source="/travellers", id=name, subject=name, data=data
            )
            bridge.blocking.publish(requested, channel="flow-in")
        entries = follow(store, trips)
        for name in trips:  # each has its end to report, and needs the bridge for it
            DBOS.retrieve_workflow(f"trip:{name}").get_result(polling_interval_sec=0.05)
    DBOS.destroy()
    assert entries == EXPECTED, entries
    print("one trip is confirmed; in the other two, each booking was undone once, in reverse order")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        folder = Path(sys.argv[2] if len(sys.argv) > 2 else temporary).resolve()
        folder.mkdir(exist_ok=True)
        main(folder)
