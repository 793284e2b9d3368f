"""Calls users' own publishers: one event at a time, in order, within a deadline."""

import asyncio
from collections.abc import Sequence
from math import inf
from time import monotonic

from flowbridge.errors import BrokerError
from flowbridge.event import Event
from flowbridge.outbound.outlet import Failures
from flowbridge.spi import EventPublisher


class OwnPublishers:
    def __init__(self, publishers: Sequence[EventPublisher], timeout: float) -> None:
        self._publishers = publishers
        self._timeout = timeout
        self._turn = asyncio.Lock()
        self._sends: set[asyncio.Task[Failures]] = set()
        self._hung_at = -inf

    def send(self, events: list[Event], confirmed: asyncio.Future[Failures] | None) -> asyncio.Task[Failures]:
        """Passes on those of the events that the broker, if there is one, confirms."""
        task = asyncio.create_task(self._send(events, confirmed, monotonic()))
        self._sends.add(task)
        task.add_done_callback(self._sends.discard)
        return task

    async def _send(
        self, events: list[Event], confirmed: asyncio.Future[Failures] | None, since: float
    ) -> Failures:
        async with self._turn:
            failures = await confirmed if confirmed else {}
            for index, event in enumerate(events):
                for publisher in () if index in failures else self._publishers:
                    try:
                        await self._publish(publisher, event, since)
                    except Exception as error:
                        failures.setdefault(index, error)
            return failures

    async def _publish(self, publisher: EventPublisher, event: Event, since: float) -> None:
        if self._hung_at < since:  # else it waited behind a call that hung, and has waited long enough
            deadline = asyncio.timeout(self._timeout)
            try:
                async with deadline:
                    return await publisher.publish(event)
            except TimeoutError:
                if not deadline.expired():
                    raise
                self._hung_at = monotonic()
        raise BrokerError(f"a publisher of your own did not return in {self._timeout:g} s (publish_timeout)")

    async def flush(self) -> None:
        if self._sends:
            await asyncio.wait(self._sends)
