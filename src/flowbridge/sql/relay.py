"""Moves events from the outbox table to the broker."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, Engine, bindparam, delete, select, update

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.errors import InvalidEvent, PublishError, SettingsError, describe, is_final_refusal
from flowbridge.settings import MIB
from flowbridge.sql.dialects import insert_unless_present
from flowbridge.sql.tables import leases, outbox
from flowbridge.tasks import in_thread

_BATCH_ROWS = 1000
_BATCH_BYTES = 2 * MIB
_LEASE = 5.0
_REFUSED_DELAY = 60.0

log = logging.getLogger("flowbridge")


class Relay:
    """It reads from the oldest row and deletes what is confirmed, so a late commit cannot be passed over.

    Of several relays, the one with the lease works. The lease only spares duplicates: two relays at once
    would both send each key's events in order.
    """

    def __init__(
        self,
        bridge: Bridge,
        service: str,
        engine: Engine,
        begin: Callable[[], AbstractContextManager[Connection]],
    ) -> None:
        self._bridge = bridge
        self._service = service
        self._engine = engine
        self._begin = begin
        self._holder = uuid4().hex
        self._expires = 0.0
        due = (outbox.c.service == service) & (outbox.c.not_before <= bindparam("now"))
        self._sizes = select(outbox.c.id, outbox.c.size).where(due).order_by(outbox.c.id).limit(_BATCH_ROWS)
        self._rows = self._sizes.with_only_columns(outbox.c.id, outbox.c.channel, outbox.c.event).where(
            outbox.c.id <= bindparam("last")
        )

    async def relay_batch(self) -> bool:
        """Whether there was anything to send."""
        rows = await in_thread(self._next_batch)
        confirmed: list[int] = []
        refused: dict[int, Exception] = {}
        by_channel = defaultdict(list)
        for row in rows:
            by_channel[row.channel].append(row)
        sends = [self._send(share, channel, confirmed, refused) for channel, share in by_channel.items()]
        errors = await asyncio.gather(*sends, return_exceptions=True)
        if confirmed or refused:
            await in_thread(self._settle, confirmed, refused)
        for error in filter(None, errors):
            raise error
        return bool(rows)

    def _next_batch(self) -> Sequence[Any]:
        sizes = self._select(self._sizes)
        if not sizes or not self._holds_lease():
            return ()
        fitting = sum(total <= _BATCH_BYTES for total in accumulate(size for _, size in sizes))
        return self._select(self._rows, last=sizes[max(fitting - 1, 0)].id)

    def _select(self, query: Any, **parameters: int) -> Sequence[Any]:
        with self._engine.connect() as connection:
            if self._engine.name == "postgresql":
                # After a burst its statistics are old, and it would sort the whole table for each batch.
                connection.exec_driver_sql("SET LOCAL enable_sort = off")
            return connection.execute(query, {"now": time.time(), **parameters}).all()

    def _holds_lease(self) -> bool:
        now = time.time()
        if now > self._expires - _LEASE / 2:
            lease = {"holder": self._holder, "expires": now + _LEASE}
            free = (leases.c.holder == self._holder) | (leases.c.expires < now)
            with self._begin() as connection:
                connection.execute(
                    insert_unless_present(connection, leases), {"service": self._service, **lease}
                )
                if connection.execute(
                    update(leases).filter_by(service=self._service).where(free), lease
                ).rowcount:
                    self._expires = now + _LEASE
        return now < self._expires

    async def _send(
        self, rows: list[Any], channel: str, confirmed: list[int], refused: dict[int, Exception]
    ) -> None:
        errors: dict[int, Exception] = {}
        try:
            events = [wire.from_json(row.event) for row in rows]
            await self._bridge.publish_many(events, channel=channel, prepared=True)
        except PublishError as error:
            errors = {rows[failure.position].id: failure.error for failure in error.failures}
        except SettingsError as error:
            errors = {row.id: error for row in rows}
        confirmed += [row.id for row in rows if row.id not in errors]
        refused |= {row_id: error for row_id, error in errors.items() if _is_lasting(error)}
        if passing := errors.keys() - refused.keys():
            raise errors[min(passing)]

    def _settle(self, confirmed: list[int], refused: dict[int, Exception]) -> None:
        with self._begin() as connection:
            connection.execute(delete(outbox).where(outbox.c.id.in_(confirmed)))
            for row_id, error in refused.items():
                log.error(
                    "the outbox row %d was refused, and will be tried again: %s", row_id, describe(error)
                )
                later = {"not_before": time.time() + _REFUSED_DELAY, "error": describe(error)}
                connection.execute(update(outbox).filter_by(id=row_id), later)

    def release(self) -> None:
        if self._expires:
            self._expires = 0.0
            with self._begin() as connection:
                connection.execute(delete(leases).filter_by(service=self._service, holder=self._holder))


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, InvalidEvent | SettingsError) or is_final_refusal(error)
