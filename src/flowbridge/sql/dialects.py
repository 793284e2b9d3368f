"""What differs between SQLite and PostgreSQL, and between a connection and a session."""

import json
import sqlite3
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

from sqlalchemy import URL, Connection, Engine, Insert, Table, create_engine, event, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session, scoped_session

from flowbridge.errors import SettingsError, needs_extra

Transaction = Connection | Session | scoped_session[Any]

_INSERTS: dict[str, Any] = {"sqlite": sqlite.insert, "postgresql": postgresql.insert}
_BUSY_TIMEOUT = 30


def engine_for(database: str | URL | Engine) -> Engine:
    if not isinstance(database, str | URL | Engine):
        raise SettingsError(f"the store takes a URL or a plain Engine, not a {type(database).__name__}")
    try:
        url = database.url if isinstance(database, Engine) else make_url(database)
    except (ArgumentError, ValueError):
        raise SettingsError("the store's database is not a URL, such as sqlite:///orders.db") from None
    backend = url.get_backend_name()
    if backend not in _INSERTS:
        raise SettingsError(f"the store works on {' and '.join(_INSERTS)}, not on {backend!r}")
    if backend == "sqlite" and url.database in (None, "", ":memory:"):
        raise SettingsError("an SQLite database in memory would lose its events: give a file")
    if isinstance(database, Engine):
        return database
    if url.drivername == "postgresql":
        url = url.set(drivername="postgresql+psycopg")  # the default only since SQLAlchemy 2.1
    if url.get_dialect().is_async:
        raise SettingsError(
            f"the store needs a blocking driver, not {url.drivername!r}. Your sessions may be async."
        )
    if backend == "postgresql":
        with needs_extra("postgres"):
            return create_engine(url, pool_pre_ping=True, hide_parameters=True)
    engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT}, hide_parameters=True)
    event.listen(engine, "connect", _use_write_ahead_log)
    return engine


def _use_write_ahead_log(connection: Any, _: object) -> None:
    # SQLite does not wait for the lock that this needs. The mode lasts, so one success is enough.
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode=WAL")


def connection_of(transaction: Transaction) -> Connection:
    if isinstance(transaction, Session | scoped_session):
        return transaction.connection()
    if not isinstance(transaction, Connection):
        raise TypeError(
            f"a transaction is a Connection or a Session, not a {type(transaction).__name__}. "
            "With an async one, write `await session.run_sync(store.publish, event)`."
        )
    return transaction


def digest(*parts: str) -> str:
    """A key of fixed size, as an index cannot hold text of any length."""
    return blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def lock_number(name: str) -> int:
    return int(digest(name), 16) >> 65


def insert_unless_present(connection: Connection, table: Table) -> Insert:
    return _insert_unless_present(connection.dialect.name, table)


@cache
def _insert_unless_present(dialect: str, table: Table) -> Insert:
    statement: Insert = _INSERTS[dialect](table).on_conflict_do_nothing()
    return statement.execution_options(preserve_rowcount=True)


def lock_until_commit(connection: Connection, name: str) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(lock_number(name))))
    elif not getattr(connection.connection.driver_connection, "in_transaction", True):
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # SQLite's one lock, which a write has taken already
