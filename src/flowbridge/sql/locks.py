"""Named locks between processes, on PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

from sqlalchemy import Connection, Engine, func, select

from flowbridge.backoff import backoff
from flowbridge.errors import SettingsError
from flowbridge.sql.dialects import lock_number


class Locks:
    """They share one connection, so a lock that is held for long takes nothing from the pool."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "flowbridge locks")
        self._connection: Connection | None = None
        self._held: set[int] = set()  # the database would grant them again, as the connection is the same

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        if self._engine.dialect.name != "postgresql":
            raise SettingsError("a lock between processes needs a store on PostgreSQL")
        number, taken = lock_number(name), list[int]()
        try:
            for tries in count(1):
                await asyncio.wrap_future(self._thread.submit(self._try, number, taken))
                if taken:
                    break
                await asyncio.sleep(backoff(tries, 0.01, 0.5))
            yield
        finally:  # on the one thread, this follows a try that was under way when its caller was cancelled
            self._thread.submit(self._release, taken)

    def _try(self, number: int, taken: list[int]) -> None:
        if number not in self._held and self._ask(func.pg_try_advisory_lock(number)):
            self._held.add(number)
            taken.append(number)

    def _release(self, taken: list[int]) -> None:
        for number in taken:
            self._held.discard(number)
            self._ask(func.pg_advisory_unlock(number))

    def _ask(self, question: Any) -> bool:
        if self._connection is None:
            self._connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            return bool(self._connection.scalar(select(question)))
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()  # back in the pool, it would keep its locks
            connection.close()

    async def close(self) -> None:
        if self._connection is not None:
            with suppress(RuntimeError):  # at exit there is no thread, and the connection ends anyway
                await asyncio.wrap_future(self._thread.submit(self._disconnect))
