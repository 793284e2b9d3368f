"""The tests that every connector must pass. They need pytest-asyncio and a running broker.

Subclass `ConnectorContract` under a name that starts with `Test`, and give it a `url` fixture.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any
from uuid import uuid4

from flowbridge import Bridge, DoNotRetry, Event, wire
from flowbridge.connectors import Connector, Delivery, Source
from flowbridge.connectors.link import make_connector
from flowbridge.errors import needs_extra
from flowbridge.settings import MIB, Channel
from flowbridge.tasks import cancel

with needs_extra("testing"):
    import pytest


async def until(condition: Callable[[], object], timeout: float = 30) -> None:
    """Waits until the condition holds, or fails the test."""
    deadline = monotonic() + timeout
    while not condition():
        assert monotonic() < deadline, f"the condition did not hold within {timeout:g} s"
        await asyncio.sleep(0.005)


def numbered(count: int, *, keys: int = 0, start: int = 0) -> list[Event]:
    """Events whose data is their number, spread over some keys or none."""
    return [
        Event(type="test.numbered", source="/test", data=n, subject=f"key-{n % keys}" if keys else None)
        for n in range(start, start + count)
    ]


def collect(bridge: Bridge) -> list[Event]:
    """A list that fills with what the bridge receives on `flow-in`."""
    events: list[Event] = []

    @bridge.on()
    async def keep(event: Event) -> None:
        events.append(event)

    return events


def numbers(events: Sequence[Event]) -> list[int]:
    return sorted(event.data for event in events)


def assert_in_order_by_key(events: Sequence[Event]) -> None:
    by_key = defaultdict(list)
    for event in events:
        by_key[event.subject].append(event.data)
    for key, seen in by_key.items():
        assert seen == sorted(seen), f"the events of {key} came as {seen}"


class _Inbox:
    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        self.deliveries += deliveries

    async def recall(self) -> None:
        pass

    def numbers(self) -> list[int]:
        return [wire.decode(delivery).data for delivery in self.deliveries]


class Site:
    """A fresh address on the broker under test."""

    def __init__(self, url: str, options: dict[str, Any] | None = None) -> None:
        self.url = url
        self.options = options or {}
        self.address = f"test-{uuid4().hex[:12]}"

    def bridge(self, group: str = "first", **settings: Any) -> Bridge:
        """A bridge whose `flow-out` and `flow-in` are both this address."""
        defaults = {
            "address": self.address,
            "options": self.options,
            "lifecycle": False,
            "retry": {"delay": 0.01},
        }
        return Bridge(self.url, service=group, **defaults | settings)

    async def publish(self, events: Sequence[Event]) -> None:
        async with self.bridge() as bridge:
            await bridge.publish_many(events)

    @asynccontextmanager
    async def connector(self) -> AsyncIterator[Connector]:
        connector = make_connector("test", Channel.model_validate({"url": self.url, "options": self.options}))
        try:
            await connector.ping()
            yield connector
        finally:
            await connector.close()

    async def send(self, *messages: wire.Message) -> None:
        async with self.connector() as connector:
            sender = await connector.sender(self.address)
            try:
                assert not await sender.send(messages)
            finally:
                await sender.close()

    @asynccontextmanager
    async def reading(self, max_in_flight: int = 1000) -> AsyncIterator[_Inbox]:
        """Reads as the group `first` through the connector alone. Nothing is acknowledged for you."""
        source = Source(
            address=self.address,
            group="first",
            concurrency=max_in_flight,
            max_in_flight=max_in_flight,
            max_in_flight_bytes=32 * MIB,
            recall_timeout=1,
        )
        inbox = _Inbox()
        async with self.connector() as connector:
            subscribed = asyncio.Event()

            async def follow() -> None:
                while True:
                    feed = await connector.subscribe(source, inbox)
                    subscribed.set()
                    try:
                        await feed.run()
                    finally:
                        await feed.close()

            following = asyncio.create_task(follow())
            try:
                await until(lambda: subscribed.is_set() or (following.done() and following.result()))
                yield inbox
            finally:
                await cancel(following)


@pytest.mark.asyncio
class ConnectorContract:
    @pytest.fixture
    def options(self) -> dict[str, Any]:
        return {}

    @pytest.fixture
    def site(self, url: str, options: dict[str, Any]) -> Site:
        return Site(url, options)

    @pytest.mark.parametrize("mode", ["binary", "structured"])
    async def test_round_trip(self, site: Site, mode: str) -> None:
        payloads = [{"total": 12.5, "note": "naïve ☃"}, [1, None], "text", b"\x00\xff", b"x" * 300_000]
        sent = [Event(type="a.b", source="/é", subject="one", urgent=True, data=data) for data in payloads]
        bridge = site.bridge(mode=mode)
        received = collect(bridge)
        async with bridge:
            for event in sent:
                await bridge.publish(event)
            await until(lambda: len(received) == len(sent))
        assert received == sent
        assert [event.data for event in received] == payloads

    async def test_empty_bodies(self, site: Site) -> None:
        sent = [Event(type="a", source="/s", subject="one", data=data) for data in (None, b"", "")]
        sent += [Event(type="a", source="/s", subject="one", datacontenttype="text/plain")]
        keyless = Event(type="a", source="/s")
        bridge = site.bridge()
        received = collect(bridge)
        async with bridge:
            await bridge.publish_many([*sent, keyless])
            await until(lambda: len(received) == 5)
        assert keyless in received
        assert [event for event in received if event.subject] == sent
        assert [event.data for event in received if event.subject] == [None, b"", "", None]

    async def test_odd_headers(self, site: Site) -> None:
        (event,) = numbered(1)
        async with site.connector() as connector:
            binding = connector.binding
        message = wire.encode(event, "binary", binding)
        odd = [("null", None), binding.header("Empty", ""), binding.header("ünï code", "☃\n")]
        message.headers = [*odd, *message.headers]
        await site.send(message)
        bridge = site.bridge()
        received = collect(bridge)
        async with bridge:
            await until(lambda: received)
        assert received == [event]

    async def test_addresses_are_isolated(self, site: Site) -> None:
        here, there = site.bridge(), Site(site.url, site.options).bridge()
        got_here, got_there = collect(here), collect(there)
        async with here, there:
            await here.publish_many(numbered(20, keys=1))
            await there.publish_many(numbered(20, keys=1, start=20))
            await until(lambda: len(got_here) >= 20 and len(got_there) >= 20)
        assert (numbers(got_here), numbers(got_there)) == (list(range(20)), list(range(20, 40)))

    async def test_one_group_shares_the_events(self, site: Site) -> None:
        one, two = site.bridge(), site.bridge()
        got_one, got_two = collect(one), collect(two)
        async with one, two:
            await one.publish_many(numbered(300, keys=30))
            await until(lambda: len(got_one) + len(got_two) >= 300)
        assert numbers(got_one + got_two) == list(range(300))
        assert_in_order_by_key(got_one)
        assert_in_order_by_key(got_two)

    async def test_each_group_gets_every_event(self, site: Site) -> None:
        one, two = site.bridge("one"), site.bridge("two")
        got_one, got_two = collect(one), collect(two)
        async with one, two:
            await one.publish_many(numbered(100, keys=7))
            await until(lambda: len(got_one) >= 100 and len(got_two) >= 100)
        assert numbers(got_one) == numbers(got_two) == list(range(100))

    async def test_the_first_subscriber_gets_what_came_before_it(self, site: Site) -> None:
        await site.publish(numbered(200, keys=3))
        bridge = site.bridge()
        received = collect(bridge)
        async with bridge:
            await bridge.publish_many(numbered(200, keys=3, start=200))
            await until(lambda: len(received) >= 400)
        assert numbers(received) == list(range(400))
        assert_in_order_by_key(received)

    async def test_order_by_key_holds_through_errors(self, site: Site) -> None:
        chance = random.Random(7)
        bridge = site.bridge(retry={"attempts": 50, "delay": 0.001})
        received: list[Event] = []
        busy: set[str | None] = set()
        overlaps = []

        @bridge.on()
        async def unreliable(event: Event) -> None:
            overlaps.append((event.subject in busy, len(busy)))
            busy.add(event.subject)
            await asyncio.sleep(chance.random() / 500)
            busy.discard(event.subject)
            if chance.random() < 0.2:
                raise ConnectionError("injected")
            received.append(event)

        async with bridge:
            await bridge.publish_many(numbered(600, keys=40))
            await until(lambda: len(received) >= 600)
            assert bridge.health().incoming["flow-in"].retried > 0
        assert numbers(received) == list(range(600))
        assert_in_order_by_key(received)
        assert not any(same_key for same_key, _ in overlaps)
        assert max(others for _, others in overlaps) > 8

    async def test_what_was_not_acknowledged_comes_again(self, site: Site) -> None:
        async with site.reading() as inbox:
            await site.publish(numbered(10, keys=1))
            await until(lambda: len(inbox.deliveries) == 10)
            for delivery in inbox.deliveries[:4]:
                delivery.acknowledge()
        async with site.reading() as inbox:
            await until(lambda: len(inbox.deliveries) >= 6)
        assert inbox.numbers() == list(range(4, 10))

    async def test_acknowledgements_out_of_order(self, site: Site) -> None:
        async with site.connector() as connector:
            binding = connector.binding
        messages = [wire.encode(event, "binary", binding) for event in numbered(10, keys=1)]
        async with site.reading() as inbox:
            await site.send(*messages)
            await until(lambda: len(inbox.deliveries) == 10)
            for at in (9, 0, 5, 2, 8, 1):
                inbox.deliveries[at].acknowledge()
        await site.publish(numbered(1, keys=1, start=10))
        async with site.reading() as inbox:
            await until(lambda: 10 in inbox.numbers())
        assert inbox.numbers() == [3, 4, 6, 7, 10]

    async def test_no_more_is_delivered_than_the_window_holds(self, site: Site) -> None:
        await site.publish(numbered(200, keys=20))
        acknowledged = 0
        async with site.reading(max_in_flight=16) as inbox:
            while acknowledged < 200:
                await until(lambda: inbox.deliveries)
                await asyncio.sleep(0.01)  # time for too many to arrive
                assert len(inbox.deliveries) <= 16
                acknowledged += len(inbox.deliveries)
                while inbox.deliveries:
                    inbox.deliveries.pop().acknowledge()
        assert acknowledged == 200

    async def test_stopping_flushes_publishes(self, site: Site) -> None:
        async with site.bridge() as bridge:
            publishes = [asyncio.create_task(bridge.publish(event)) for event in numbered(200, keys=5)]
            await asyncio.sleep(0)
        await asyncio.gather(*publishes)
        reader = site.bridge()
        received = collect(reader)
        async with reader:
            await until(lambda: len(received) >= 200)
        assert numbers(received) == list(range(200))
        assert_in_order_by_key(received)

    async def test_a_dead_letter_does_not_hold_up_its_key(self, site: Site) -> None:
        bridge = site.bridge()
        received = []

        @bridge.on()
        async def refuse_the_first(event: Event) -> None:
            if event.data == 0:
                raise DoNotRetry("not this one")
            received.append(event.data)

        async with bridge:
            await bridge.publish_many(numbered(3, keys=1))
            await until(lambda: len(received) == 2)
            assert bridge.health().incoming["flow-in"].dead_lettered == 1
        assert received == [1, 2]
