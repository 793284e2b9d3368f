import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select, text, update

from flowbridge import Bridge, Event, SettingsError
from flowbridge.sql import Store, inbox, tables
from flowbridge.testing import Harness
from flowbridge.testing.contract import numbered, until


@pytest.fixture
def bridge():
    return Bridge()


@pytest.fixture
def store(bridge, database):
    store = Store(bridge, database)
    store.create_tables()
    yield store
    store.engine.dispose()


def test_each_consumer_accepts_a_source_and_id_once(store):
    event = Event(type="t", source="/s", id="x'\x00" * 5000)
    with store.begin() as transaction:
        accept = store.inbox("a").accept
        assert accept(transaction, event)
        assert not accept(transaction, event.replace(type="another"))
        assert accept(transaction, event.replace(source="/another"))
        assert accept(transaction, event, "instance")
        assert store.inbox("b").accept(transaction, event)


def test_of_concurrent_duplicates_one_is_accepted(store):
    [event] = numbered(1)

    def accept(_):
        with store.engine.begin() as transaction:
            accepted = store.inbox("a").accept(transaction, event)
            time.sleep(0.02)
            return accepted

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(accept, range(4))) == [False, False, False, True]


async def test_a_handler_that_fails_leaves_nothing_and_is_called_again(bridge, store):
    calls = []
    with store.begin() as transaction:
        transaction.execute(text("create table effects (number integer)"))

    @bridge.on()
    @store.inbox("a").once
    def apply(event, transaction):
        transaction.execute(text("insert into effects values (1)"))
        store.publish(transaction, Event(type="applied", source="/s"))
        calls.append(event)
        assert len(calls) > 1

    async with Harness(bridge) as harness:
        await harness.send(*numbered(1, keys=1) * 2)
        applied = await harness.wait_for("applied")
    assert (len(calls), harness.published()) == (2, [applied])
    with store.begin() as transaction:
        assert transaction.scalar(text("select count(*) from effects")) == 1


def test_handlers_that_would_skip_their_work_are_refused(store):
    async def never_awaited(event, transaction):
        pass

    with pytest.raises(TypeError, match="plain `def`"):
        store.inbox("a").once(never_awaited)
    store.inbox("a").once(print)
    with pytest.raises(SettingsError, match="an inbox of its own"):
        store.inbox("a").once(print)


def test_kept_events_are_taken_in_order_by_type_and_instance(store):
    mail = store.inbox("a")
    paid, first, second = (Event(type=name, source="/s") for name in ("paid", "vote.yes", "vote.no"))
    with store.begin() as transaction:
        for event in (paid, first, second):
            mail.keep(transaction, "order-1", event)
    with store.begin() as transaction:
        assert mail.take(transaction, "order-1", "vote.*") == first
        transaction.rollback()
    with store.begin() as transaction:
        assert mail.take(transaction, "order-2") is None
        assert [mail.take(transaction, "order-1", "vote.*") for _ in range(3)] == [first, second, None]
        assert mail.take(transaction, "order-1") == paid


def test_a_wait_does_not_miss_an_event_that_is_being_kept(store):
    mail, [event] = store.inbox("a"), numbered(1)

    def take():
        with store.engine.begin() as transaction:
            return mail.take(transaction, "order-1")

    with ThreadPoolExecutor(1) as thread:
        with store.engine.begin() as transaction:
            mail.keep(transaction, "order-1", event)
            taken = thread.submit(take)
            time.sleep(0.1)
        assert taken.result() == event


async def test_old_rows_are_pruned_and_kept_events_are_not(bridge, store, monkeypatch):
    monkeypatch.setattr(inbox, "_PRUNE_BATCH", 2)
    mail, (*old, recent) = store.inbox("a"), numbered(6)

    def rows():
        with store.begin() as transaction:
            return transaction.scalar(select(func.count()).select_from(tables.inbox))

    with store.begin() as transaction:
        for event in old:
            mail.accept(transaction, event)
        mail.keep(transaction, "order-1", old[0])
        transaction.execute(update(tables.inbox).values(expires=tables.inbox.c.expires - 30 * 24 * 3600))
        mail.accept(transaction, recent)
    async with bridge:
        await until(lambda: rows() == 1)
    with store.begin() as transaction:
        assert not mail.accept(transaction, recent)
        assert mail.take(transaction, "order-1") == old[0]


async def test_a_lock_excludes_other_tasks_and_other_stores(postgres):
    bridges, inside, most = [Bridge(), Bridge()], [], []
    stores = [Store(bridge, postgres) for bridge in bridges]

    async def hold(store):
        async with store.lock("order-1"):
            inside.append(store)
            await asyncio.sleep(0.02)
            most.append(len(inside))
            inside.pop()

    async with bridges[0], bridges[1]:
        cancelled = asyncio.create_task(hold(stores[0]))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait_for(asyncio.gather(*map(hold, stores * 3)), 20)
    assert most == [1] * 6


async def test_a_lost_database_connection_uses_up_no_attempts(postgres):
    bridge, calls = Bridge(service="payments", retry={"attempts": 1}), []
    store = Store(bridge, postgres)

    @bridge.on()
    @store.inbox("capture").once
    def capture(event, transaction):
        calls.append(event.id)
        if len(calls) == 1:
            transaction.execute(text("select pg_terminate_backend(pg_backend_pid())"))

    async with bridge:
        await bridge.deliver(Event(type="a", source="/s"))
        assert (len(calls), bridge.health().incoming["flow-in"].dead_lettered) == (2, 0)


async def test_the_harness_waits_for_the_outbox(tmp_path):
    bridge = Bridge(service="payments")
    store = Store(bridge, f"sqlite:///{tmp_path}/payments.db", poll_interval=0.3)

    @bridge.on("placed")
    @store.inbox("capture").once
    def capture(event, transaction):
        store.publish(transaction, Event(type="captured", source="/payments"))

    async with Harness(bridge, timeout=30) as harness:
        await harness.send(Event(type="placed", source="/shop"))
        assert len(harness.published("captured")) == 1
