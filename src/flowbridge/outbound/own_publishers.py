"""Calls users' own publishers, in order by key and within a deadline."""

import asyncio
from collections.abc import Sequence
from math import inf
from time import monotonic

from flowbridge.errors import BrokerError
from flowbridge.event import Event
from flowbridge.outbound.outlet import Failures
from flowbridge.spi import EventPublisher
from flowbridge.wire import Message

Send = asyncio.Future[Failures]


class OwnPublishers:
    def __init__(self, publishers: Sequence[EventPublisher], timeout: float) -> None:
        self._publishers = publishers
        self._timeout = timeout
        self._sends: dict[Send, set[bytes]] = {}
        self._latest: dict[bytes, Send] = {}
        self._hung_at: dict[int, float] = {}  # by the publisher's id
        self._given_up = False

    def send(self, events: list[Event], messages: list[Message], confirmed: Send | None) -> Send:
        """Passes on those of the events that the broker, if there is one, confirms."""
        keys = {message.key for message in messages if message.key is not None}
        earlier = {self._latest[key] for key in keys if key in self._latest}
        send = asyncio.create_task(self._send(events, confirmed, earlier, monotonic()))
        self._sends[send] = keys
        self._latest.update(dict.fromkeys(keys, send))
        send.add_done_callback(self._forget)
        return asyncio.shield(send)  # later sends wait for it, even if its caller does not

    def _forget(self, send: Send) -> None:
        for key in self._sends.pop(send):
            if self._latest.get(key) is send:
                del self._latest[key]

    async def _send(
        self, events: list[Event], confirmed: Send | None, earlier: set[Send], since: float
    ) -> Failures:
        refused = await confirmed if confirmed else {}
        if earlier:
            await asyncio.wait(earlier)
        failures = dict(refused)
        for index, event in enumerate(events):
            for publisher in () if index in refused else self._publishers:
                try:
                    await self._publish(publisher, event, since)
                except Exception as error:
                    failures.setdefault(index, error)
        return failures

    async def _publish(self, publisher: EventPublisher, event: Event, since: float) -> None:
        # What has waited behind a call that hung has waited long enough.
        if self._hung_at.get(id(publisher), -inf) < since and not self._given_up:
            deadline = asyncio.timeout(self._timeout)
            try:
                async with deadline:
                    return await publisher.publish(event)
            except TimeoutError:
                if not deadline.expired():
                    raise
                self._hung_at[id(publisher)] = monotonic()
        raise BrokerError(f"a publisher of your own did not take it in {self._timeout:g} s (publish_timeout)")

    async def flush(self) -> None:
        """What has not begun by the deadline fails."""
        if self._sends:
            _, late = await asyncio.wait(self._sends, timeout=self._timeout)
            self._given_up = True
            if late:
                await asyncio.wait(late)
