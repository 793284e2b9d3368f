import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import select, text, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from flowbridge import (
    Bridge,
    Event,
    FlowbridgeError,
    InvalidEvent,
    MessageRefused,
    SettingsError,
    workflow_context,
)
from flowbridge.errors import BrokerFull
from flowbridge.sql import Store, relay, tables
from flowbridge.sql.dialects import engine_for
from flowbridge.testing.contract import assert_in_order_by_key, collect, numbered, numbers, until
from tests.process import Process, wait_until


def looped(**settings):
    return Bridge(address="loop", lifecycle=False, **settings)


class Broker:
    """Stands between the relay and nothing, and fails as told."""

    def __init__(self, bridge):
        self.events = []
        self.fault = lambda event: None
        bridge.replace_publisher(self)

    async def publish(self, event):
        if error := self.fault(event):
            raise error
        self.events.append(event)

    async def close(self):
        pass


async def test_an_event_is_published_if_and_only_if_its_transaction_commits(database):
    bridge = looped()
    store, received = Store(bridge, database), collect(bridge)
    lost, kept, last = numbered(3, keys=1)
    async with bridge:
        with Session(store.engine) as session:
            store.publish(session, lost)
            session.rollback()
            store.publish(session, kept)
            with session.begin_nested() as savepoint:
                store.publish(session, lost)
                savepoint.rollback()
            store.publish(session, last)
            session.commit()
        await until(lambda: last in received and not store.unpublished())
    assert received == [kept, last]


@pytest.mark.parametrize("data", [b"\x00\xff", "text \x00 ☃", None, {"price": 1.10}])
async def test_an_event_keeps_its_bytes_and_is_decorated_once_where_it_was_written(database, data):
    bridge = looped()
    bridge.add_decorator(lambda event: event.replace(marks=(event.get_extension("marks") or "") + "x"))
    store, received = Store(bridge, database), collect(bridge)
    event = Event(type="t", source="/s", data=data)
    store.create_tables()
    with workflow_context("order-1"), store.begin() as transaction:
        store.publish(transaction, event)
    async with bridge:
        await until(lambda: received)
    assert received == [event.replace(marks="x", flowinstanceid="order-1")]


async def test_a_transaction_that_commits_after_a_later_one_is_not_skipped(postgres):
    bridge = looped()
    store, received = Store(bridge, postgres), collect(bridge)
    early, late = numbered(2)
    async with bridge:
        with store.begin() as slow:
            store.publish(slow, early)
            with store.begin() as quick:
                store.publish(quick, late)
            await until(lambda: received == [late] and not store.unpublished())
        await until(lambda: received == [late, early])


async def test_several_relays_send_each_event_once_and_in_order(database):
    bridges = [Bridge("memory://", address="loop", lifecycle=False) for _ in range(3)]
    stores, received = (
        [Store(bridge, database, poll_interval=0.005) for bridge in bridges],
        collect(bridges[0]),
    )
    async with AsyncExitStack() as stack:
        await asyncio.gather(*map(stack.enter_async_context, bridges))
        for batch in range(30):
            with stores[batch % 3].begin() as transaction:
                stores[batch % 3].publish(transaction, *numbered(100, keys=7, start=batch * 100))
            await asyncio.sleep(0.002)
            if batch in (10, 20):  # whichever has the lease hands it on
                await bridges[batch // 10].stop()
        await until(lambda: len(received) >= 3000 and not stores[0].unpublished())
    assert numbers(received) == list(range(3000))
    assert_in_order_by_key(received)


@pytest.mark.parametrize("outage", [ConnectionError, BrokerFull])
async def test_events_wait_out_an_outage_and_a_stop_sends_what_is_left(database, outage):
    bridge = Bridge()
    store, broker, tries = Store(bridge, database, poll_interval=60), Broker(bridge), []
    broker.fault = lambda event: tries.append(event) or outage("away")
    store.create_tables()
    with store.begin() as transaction:
        store.publish(transaction, *numbered(3, keys=1))
    async with bridge:
        await until(lambda: len(tries) > 3)
        assert store.unpublished() == 3
        broker.fault = lambda event: None
        await until(lambda: not store.unpublished())
        with store.begin() as transaction:
            store.publish(transaction, *numbered(1, start=3))
    assert [event.data for event in broker.events] == [0, 1, 2, 3]


async def test_a_refused_event_stays_with_its_reason_and_blocks_no_other(database):
    bridge = Bridge()
    store, broker = Store(bridge, database), Broker(bridge)
    broker.fault = lambda event: MessageRefused("too large") if event.data == 0 else None
    async with bridge:
        with store.begin() as transaction:
            store.publish(transaction, *numbered(2))
        await until(lambda: store.unpublished() == 1)
        broker.fault = lambda event: None
        with store.begin() as transaction:
            assert transaction.scalar(select(tables.outbox.c.error)) == "too large"
            transaction.execute(update(tables.outbox), {"not_before": 0})
        await until(lambda: numbers(broker.events) == [0, 1])


async def test_large_events_go_in_small_batches_and_each_to_its_channel(database, monkeypatch):
    monkeypatch.setattr(relay, "_BATCH_BYTES", 10)
    bridge = Bridge(outgoing={"flow-in": {}})
    store, received = Store(bridge, database), collect(bridge)
    async with bridge:
        with store.begin() as transaction:
            for event in numbered(6, keys=1):
                store.publish(transaction, event, channel="flow-in" if event.data % 2 else None)
        await until(lambda: not store.unpublished() and len(received) == 3)
    assert [event.data for event in received] == [1, 3, 5]


async def test_services_that_share_a_database_relay_only_their_own_events(database):
    ours, theirs = looped(service="a"), Store(looped(service="b"), database)
    store, received = Store(ours, database), collect(ours)
    async with ours:
        with store.begin() as transaction:
            theirs.publish(transaction, *numbered(1))
            store.publish(transaction, *numbered(1, start=1))
        await until(lambda: received)
    assert (numbers(received), theirs.unpublished()) == ([1], 1)


async def test_an_async_session_writes_through_run_sync(tmp_path):
    bridge = looped()
    store, received = Store(bridge, f"sqlite:///{tmp_path}/a.db"), collect(bridge)
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/a.db")
    async with bridge:
        async with AsyncSession(engine) as session, session.begin():
            with pytest.raises(TypeError, match="run_sync"):
                store.publish(session, *numbered(1))
            with workflow_context("order-1"):
                await session.run_sync(store.publish, *numbered(1))
        await until(lambda: received)
    await engine.dispose()
    assert received[0].get_extension("flowinstanceid") == "order-1"


def test_a_program_that_ends_without_a_stop_still_empties_its_outbox(tmp_path):
    program = """
from flowbridge import Bridge, Event
from flowbridge.sql import Store
store = Store(bridge := Bridge(), poll_interval=60)
bridge.blocking.start()
with store.begin() as transaction:
    store.publish(transaction, Event(type="t", source="/s"))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True).stderr == b""
    assert Store(Bridge(), f"sqlite:///{tmp_path}/flowbridge.db").unpublished() == 0


def test_what_could_never_be_published_fails_its_transaction(tmp_path):
    store = Store(Bridge(max_event_bytes=1000), f"sqlite:///{tmp_path}/a.db")
    store.create_tables()
    with store.begin() as transaction:
        with pytest.raises(SettingsError, match="Did you mean 'flow-out'"):
            store.publish(transaction, *numbered(1), channel="flow-ot")
        with pytest.raises(InvalidEvent, match="max_event_bytes"):
            store.publish(transaction, *numbered(1), Event(type="t", source="/s", data=b"x" * 1000))
        with pytest.raises(InvalidEvent, match="NaN"):
            store.publish(transaction, Event(type="t", source="/s", data=[float("nan")]))
    assert store.unpublished() == 0


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("orders.db", "not a URL"),
        ("sqlite://", "in memory"),
        ("mysql://localhost/a", "not on 'mysql'"),
        ("sqlite+aiosqlite:///a.db", "blocking driver"),
    ],
)
def test_a_database_that_cannot_serve_is_named(url, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Store(Bridge(), url)


async def test_tables_of_a_later_version_stop_the_start(database):
    bridge = Bridge()
    store = Store(bridge, database)
    store.create_tables()
    with store.begin() as transaction:
        transaction.execute(update(tables.version), {"version": 2})
    with pytest.raises(FlowbridgeError, match="have version 2"):
        await bridge.start()


VERSION_1 = """
create table flowbridge_version (id integer primary key, version integer not null);
create table flowbridge_leases (service text primary key, holder varchar(32) not null,
    expires double not null);
create table flowbridge_outbox (id integer primary key autoincrement, service text not null, channel text,
    event text not null, size integer not null, not_before double not null, error text);
create table flowbridge_inbox (digest varchar(32) primary key, expires double not null);
create table flowbridge_kept (id integer primary key autoincrement, mailbox varchar(32) not null,
    type text not null, event text not null);
insert into flowbridge_version values (1, 1);
insert into flowbridge_outbox values (1, 'orders', 'flow-out', :event, 1, 0, null);
insert into flowbridge_inbox values ('b3d6d4ee7038438b641455fef07c3854', 4e9);
insert into flowbridge_kept values (1, '6a53ef28028609301073ed6f9b94a3b6', 't', :event)
"""


async def test_tables_of_version_1_open_whole(tmp_path):
    event = {"specversion": "1.0", "id": "1", "source": "/s", "type": "t", "data": 7}
    bridge = looped(service="orders")
    store, received = Store(bridge, f"sqlite:///{tmp_path}/a.db"), collect(bridge)
    with store.begin() as transaction:
        for statement in VERSION_1.split(";"):
            transaction.execute(text(statement), {"event": json.dumps(event)})
    async with bridge:
        await until(lambda: received)
        with store.begin() as transaction:
            assert not store.inbox("apply").accept(transaction, received[0])
            assert store.inbox("apply").take(transaction, "order-1").data == received[0].data == 7


def test_under_sigkill_nothing_is_lost_and_no_effect_happens_twice(database, amqp, tmp_path):
    engine = engine_for(database)
    with engine.begin() as transaction:
        transaction.execute(text("create table effects (number integer)"))

    def effects():
        with engine.connect() as connection:
            return connection.scalars(text("select number from effects order by 1")).all()

    inbox, out = ({"address": f"{amqp.address}-{name}"} for name in ("in", "out"))
    bridge = amqp.bridge(incoming={"flow-in": out}, outgoing={"flow-out": inbox})
    received = collect(bridge)
    replicas = [Process("tests.sql.service", tmp_path / "service.log") for _ in range(2)]
    try:
        with bridge.blocking as blocking:
            for replica in replicas:
                replica.start(amqp.url, amqp.address, database)
            for round_ in range(4):
                events = numbered(500, keys=20, start=round_ * 500)
                blocking.publish_many(events + events[:50])
                wait_until(lambda: len(effects()) > round_ * 500 + 150)  # noqa: B023
                replicas[round_ % 2].kill()
                replicas[round_ % 2].start(amqp.url, amqp.address, database)
            wait_until(lambda: len({event.data for event in list(received)}) == 2000)
    finally:
        for replica in replicas:
            replica.kill()
    assert effects() == list(range(2000))
    first_deliveries = list({event.id: event for event in received}.values())
    assert numbers(first_deliveries) == list(range(2000))
    assert_in_order_by_key(first_deliveries)
    engine.dispose()
