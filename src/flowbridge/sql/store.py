"""Ties a database to a bridge."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from threading import RLock

from cloudevents.core.base import BaseCloudEvent
from sqlalchemy import URL, Connection, Engine, func, insert, select

from flowbridge import wire
from flowbridge.backoff import backoff
from flowbridge.bridge import Bridge
from flowbridge.errors import SettingsError, describe, too_large
from flowbridge.sql import tables
from flowbridge.sql.dialects import Transaction, connection_of, engine_for
from flowbridge.sql.inbox import Inbox, prune
from flowbridge.sql.locks import Locks
from flowbridge.sql.relay import Relay
from flowbridge.tasks import cancel, in_thread

_DAY = 24 * 3600
_PRUNE_INTERVAL = 60.0
_INSERT = insert(tables.outbox).inline()

log = logging.getLogger("flowbridge")


class Store:
    """While the bridge runs, it relays the outbox and prunes the inboxes. Its start creates the tables."""

    def __init__(
        self,
        bridge: Bridge,
        database: str | URL | Engine = "sqlite:///flowbridge.db",
        *,
        poll_interval: float = 0.05,
        remember_days: float = 30,
    ) -> None:
        if not (poll_interval > 0 and remember_days > 0):
            raise SettingsError("the store's poll_interval and remember_days must be above 0")
        self.engine = engine_for(database)
        self._owns_engine = self.engine is not database
        self._bridge = bridge
        self._service = bridge.settings.service or ""
        self._channels = bridge.settings.outgoing_channels()
        self._poll_interval = poll_interval
        self._remember = remember_days * _DAY
        # SQLite has one writer, and makes the others sleep and poll, which starves some.
        self._turn: AbstractContextManager[object] = (
            RLock() if self.engine.name == "sqlite" else nullcontext()
        )
        self._relay = Relay(bridge, self._service, self.engine, self.begin)
        self._locks = Locks(self.engine)
        self._inboxes: dict[str, Inbox] = {}
        bridge.add_service(self._run, is_busy=self._backlog)

    @contextmanager
    def begin(self) -> Iterator[Connection]:
        """A transaction that commits unless its block raises. Any other on this database does as well."""
        with self._turn, self.engine.begin() as connection:
            yield connection

    def create_tables(self) -> None:
        with self.begin() as connection:
            tables.create(connection)

    def publish(self, transaction: Transaction, *events: BaseCloudEvent, channel: str | None = None) -> None:
        """Writes events to the outbox. They are published if, and only if, the transaction commits."""
        connection = connection_of(transaction)
        rows = []
        for given in events:
            event, channels = self._bridge.prepare(given, channel=channel)
            document = wire.to_json(event) if channels else ""
            for name in channels:
                limit = self._channels[name].max_event_bytes
                if len(document) > limit and (size := wire.encode(event).weigh()) > limit:
                    raise too_large("event", size, limit)
                row = {"service": self._service, "channel": name, "event": document, "size": len(document)}
                rows.append(row | {"not_before": 0})
        if rows:
            connection.execute(_INSERT, rows)

    def unpublished(self) -> int:
        """How many events wait in the outbox."""
        with self.engine.connect() as connection:
            query = select(func.count()).select_from(tables.outbox).filter_by(service=self._service)
            return connection.execute(query).scalar_one()

    def _backlog(self) -> str | None:
        count = self.unpublished()
        return f"the outbox holds {count}; a refused row has the reason in `error`" if count else None

    def inbox(self, name: str) -> Inbox:
        """The inbox of one consumer. Its name is stored, so it must stay the same."""
        return self._inboxes.setdefault(name, Inbox(self._service, name, self._remember, self.begin))

    def lock(self, name: str) -> AbstractAsyncContextManager[None]:
        """Excludes every other holder of the name, in any process. It needs PostgreSQL."""
        return self._locks.hold(name)

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        await in_thread(self.create_tables)
        stopping = asyncio.Event()
        relaying = asyncio.create_task(
            _repeat("relay the outbox", self._relay.relay_batch, self._poll_interval, stopping)
        )
        pruning = asyncio.create_task(_repeat("prune the inboxes", self._prune, _PRUNE_INTERVAL, stopping))
        try:
            yield
        finally:
            stopping.set()
            await asyncio.wait([relaying], timeout=self._bridge.settings.stop_timeout)
            await cancel(relaying, pruning)
            await self._locks.close()
            await in_thread(self._relay.release)
            if self._owns_engine:
                self.engine.dispose()

    async def _prune(self) -> bool:
        def prune_batch() -> bool:
            with self.begin() as connection:
                return prune(connection)

        return await in_thread(prune_batch)


async def _repeat(
    what: str, work: Callable[[], Awaitable[bool]], interval: float, stopping: asyncio.Event
) -> None:
    """Works without a pause while there is more to do. After a stop, it does what is left."""
    failures = 0
    while True:
        is_last = stopping.is_set()
        try:
            more, failures = await work(), 0
        except Exception as error:
            more, failures = False, failures + 1
            log.warning("cannot %s, and will try again: %s", what, describe(error))
        if not more:
            if is_last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), backoff(failures) if failures else interval)
