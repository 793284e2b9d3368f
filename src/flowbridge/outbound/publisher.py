"""Takes events from `publish` through the decorators and the router to their channels."""

from collections import deque
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from cloudevents.core.base import BaseCloudEvent

from flowbridge.errors import BrokerError, Failure, PublishError, describe, is_outage
from flowbridge.event import Event
from flowbridge.outbound.channel import Batch, OutgoingChannel
from flowbridge.outbound.outlet import MAX_BYTES, MAX_MESSAGES, Failures
from flowbridge.outbound.router import Router
from flowbridge.spi import Decorator, Observer

_UNOBSERVED = nullcontext()


class _Sent(NamedTuple):
    channel: str
    given: list[tuple[int, BaseCloudEvent]]
    answer: Awaitable[Failures]


class Publisher:
    def __init__(
        self, channels: Mapping[str, OutgoingChannel], router: Router, observer: Observer | None
    ) -> None:
        self._channels = channels
        self._router = router
        self._observer = observer

    async def publish(
        self, given: BaseCloudEvent, channel: str | None, decorators: Sequence[Decorator]
    ) -> None:
        with self._observer.publishing() if self._observer else _UNOBSERVED as routed:
            event = decorate(given, decorators)
            names = self._router.channels_for(event, channel)
            if routed:
                routed(names, event)
            await self._send(given, event, None, names)

    async def forward(self, event: Event, key: bytes | None, channel: str) -> None:
        """Sends a received event on as it is, under the key that it came with."""
        await self._send(event, event, key, self._router.channels_for(event, channel))

    async def _send(
        self, given: BaseCloudEvent, event: Event, key: bytes | None, names: tuple[str, ...]
    ) -> None:
        # All are encoded first, so that what one channel cannot take goes to none.
        batches, answers = [], []
        for name in names:
            channel = self._channels[name]
            batches.append((name, channel, Batch().add(event, *channel.encode(event, key))))
        for name, channel, batch in batches:
            answers.append((name, channel.send(batch)))
        for name, answer in answers:
            if failures := await answer:
                error = failures[0]
                text = f"{event!r} was not published on {name!r}: {describe(error)}"
                raise PublishError(text, [Failure(0, given, error)]) from error

    async def publish_many(
        self, events: Iterable[BaseCloudEvent], channel: str | None, decorators: Sequence[Decorator]
    ) -> None:
        if channel:
            self._router.require(channel)
        with self._observer.publishing() if self._observer else _UNOBSERVED as routed:
            used: set[str] = set()
            try:
                await self._send_all(events, channel, decorators, used)
            finally:
                if routed:
                    routed(used, None)

    async def _send_all(
        self,
        events: Iterable[BaseCloudEvent],
        channel: str | None,
        decorators: Sequence[Decorator],
        used: set[str],
    ) -> None:
        failures: list[Failure] = []
        remaining = _numbered(events, failures)
        under_way: deque[list[_Sent]] = deque()
        outage, more = None, True
        while more or under_way:
            # The next chunk is encoded while the broker works on the last.
            while more and len(under_way) < 2:
                chunk, more = self._send_chunk(remaining, channel, decorators, failures)
                under_way.append(chunk)
            for name, given, answer in under_way.popleft():
                used.add(name)
                for index, error in (await answer).items():
                    failures.append(Failure(*given[index], error))
                    if is_outage(error):
                        outage = error
                        more = False  # waiting out each chunk's deadline would take for ever
        if outage:
            unsent = BrokerError(f"it was not sent, as an earlier event failed: {outage}")
            failures += [Failure(position, event, unsent) for position, event in remaining]
        if failures:
            # An event for several channels is listed once, however many of them failed.
            failures = sorted(
                {each.position: each for each in failures}.values(), key=lambda each: each.position
            )
            first = failures[0]
            raise PublishError(
                f"{len(failures)} of the events were not published, and `failures` lists them. "
                f"The first, at position {first.position}: {describe(first.error)}",
                failures,
            ) from first.error

    def _send_chunk(
        self,
        remaining: Iterator[tuple[int, BaseCloudEvent]],
        channel: str | None,
        decorators: Sequence[Decorator],
        failures: list[Failure],
    ) -> tuple[list[_Sent], bool]:
        """Sends as many events as make a good batch, and says whether there may be more."""
        batches: dict[str, tuple[Batch, list[tuple[int, BaseCloudEvent]]]] = {}
        size, more = 0, False
        for count, numbered in enumerate(remaining, 1):
            try:
                event = decorate(numbered[1], decorators)
                names = self._router.channels_for(event, channel)
                for name, (message, weight) in [(name, self._channels[name].encode(event)) for name in names]:
                    if name not in batches:
                        batches[name] = Batch(), []
                    batch, given = batches[name]
                    batch.add(event, message, weight)
                    given.append(numbered)
                    size += weight
            except Exception as error:
                failures.append(Failure(*numbered, error))
            if count >= MAX_MESSAGES // 2 or size >= MAX_BYTES // 2:
                more = True
                break
        return [
            _Sent(name, given, self._channels[name].send(batch)) for name, (batch, given) in batches.items()
        ], more


def decorate(given: BaseCloudEvent, decorators: Sequence[Decorator]) -> Event:
    event = Event.of(given)
    for decorator in decorators:
        decorated = decorator(event)
        if decorated is not event:
            if not hasattr(decorated, "get_attributes"):
                raise TypeError(f"the decorator {decorator!r} must return an event")
            event = Event.of(decorated)
    return event


def _numbered(
    events: Iterable[BaseCloudEvent], failures: list[Failure]
) -> Iterator[tuple[int, BaseCloudEvent]]:
    """If the iterable itself raises, that is the last failure, so the caller still learns what was sent."""
    numbered, position = enumerate(events), -1
    try:
        for position, event in numbered:
            yield position, event
    except Exception as error:
        failures.append(Failure(position + 1, None, error))
