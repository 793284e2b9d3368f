"""Applies each event once, and keeps those that come before their wait."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from inspect import iscoroutinefunction

from sqlalchemy import Connection, delete, insert, select
from sqlalchemy.exc import DBAPIError

from flowbridge import wire
from flowbridge.errors import RetryLater, SettingsError, is_connection_error
from flowbridge.event import Event
from flowbridge.patterns import matches
from flowbridge.sql.dialects import (
    Transaction,
    connection_of,
    digest,
    insert_unless_present,
    lock_until_commit,
)
from flowbridge.sql.tables import inbox, kept

_PRUNE_BATCH = 5000


class Inbox:
    """What one consumer has applied. Every change is part of the caller's transaction."""

    def __init__(
        self,
        service: str,
        name: str,
        remember: float,
        begin: Callable[[], AbstractContextManager[Connection]],
    ) -> None:
        self._scope = service, name
        self._remember = remember
        self._begin = begin
        self._has_handler = False

    def accept(self, transaction: Transaction, event: Event, instance: str = "") -> bool:
        """True the first time for each (source, id), and instance if there are several to give it to.

        A duplicate in another transaction waits for this one to end.
        """
        connection = connection_of(transaction)
        row = {
            "digest": digest(*self._scope, instance, event.source, event.id),
            "expires": time.time() + self._remember,
        }
        return connection.execute(insert_unless_present(connection, inbox), row).rowcount == 1

    def once(self, handler: Callable[[Event, Connection], object]) -> Callable[[Event], None]:
        """Makes a bridge's handler of a function that applies an event in a transaction."""
        if iscoroutinefunction(handler):
            raise TypeError(f"{handler!r} must be a plain `def`: in an async handler, call `accept` yourself")
        if self._has_handler:  # the first would accept an event, and the second take it for a duplicate
            raise SettingsError(f"the inbox {self._scope[1]!r} has a handler: give each an inbox of its own")
        self._has_handler = True

        @wraps(handler, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def handle(event: Event) -> None:
            is_new = False
            try:
                with self._begin() as connection:
                    if is_new := self.accept(connection, event):
                        handler(event, connection)
            except DBAPIError as error:  # one from the handler's own statement may never pass
                if error.connection_invalidated or (not is_new and is_connection_error(error)):
                    raise RetryLater(f"the database is away ({type(error.orig).__name__})") from error
                raise

        return handle

    def keep(self, transaction: Transaction, instance: str, event: Event) -> None:
        """Holds an event for an instance. Like `take`, it locks that instance until the transaction ends."""
        connection, mailbox = self._lock(transaction, instance)
        connection.execute(
            insert(kept), {"mailbox": mailbox, "type": event.type, "event": wire.to_json(event)}
        )

    def take(self, transaction: Transaction, instance: str, *types: str) -> Event | None:
        """Removes the instance's oldest kept event of these types or globs, or of any type."""
        connection, mailbox = self._lock(transaction, instance)
        query = select(kept.c.id, kept.c.type).where(kept.c.mailbox == mailbox).order_by(kept.c.id)
        with connection.execute(query.execution_options(yield_per=100)) as rows:
            wanted = (row.id for row in rows if not types or matches(row.type, types))
            if (row_id := next(wanted, None)) is None:
                return None
        return wire.from_json(
            connection.execute(delete(kept).filter_by(id=row_id).returning(kept.c.event)).scalar_one()
        )

    def _lock(self, transaction: Transaction, instance: str) -> tuple[Connection, str]:
        connection, mailbox = connection_of(transaction), digest(*self._scope, instance)
        lock_until_commit(connection, mailbox)
        return connection, mailbox


def prune(connection: Connection) -> bool:
    """Forgets a batch of old events, and says whether there may be more."""
    old = (
        select(inbox.c.digest)
        .where(inbox.c.expires < time.time())
        .limit(_PRUNE_BATCH)
        .with_for_update(skip_locked=True)
    )
    return connection.execute(delete(inbox).where(inbox.c.digest.in_(old))).rowcount == _PRUNE_BATCH
