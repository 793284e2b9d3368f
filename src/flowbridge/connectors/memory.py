"""A broker inside the process, with groups, a backlog and redelivery."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import ClassVar
from weakref import WeakKeyDictionary

from flowbridge.connectors.protocol import Delivery, Receiver, Source
from flowbridge.connectors.window import Window
from flowbridge.errors import BrokerError, SettingsError
from flowbridge.settings import MIB, PRIVATE_MEMORY, BrokerUrl, Count, Table
from flowbridge.wire import Binding, Message

_BATCH = 200
_HISTORY = 10_000  # messages that a later group can still read
_HISTORY_BYTES = 32 * MIB

Entry = tuple[int, Message, int]  # position, message, size


class MemoryOptions(Table):
    max_backlog_bytes: Count = 256 * MIB


class MemoryDelivery(Delivery, gc=False):
    def origin(self) -> Mapping[str, str]:
        return {"offset": str(self.position)}


class Group:
    """One group's backlog. A key stays with one member for as long as any of its messages is unfinished."""

    def __init__(self) -> None:
        self.backlog: deque[Entry] = deque()
        self.bytes = 0
        self.members: list[MemoryFeed] = []
        self.owners: dict[bytes, MemoryFeed] = {}
        self._turn = 0
        self._scheduled = False

    def extend(self, entries: Sequence[Entry], size: int) -> None:
        self.backlog.extend(entries)
        self.bytes += size
        self.wake()

    def put_back(self, entries: Sequence[Entry]) -> None:
        # Sorted with what other members put back; the rest is in order, which sorts in linear time.
        self.backlog = deque(sorted([*entries, *self.backlog], key=lambda entry: entry[0]))
        self.bytes += sum(size for _, _, size in entries)
        self.wake()

    def wake(self) -> None:
        if self.backlog and self.members and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._hand_out)

    def _hand_out(self) -> None:
        self._scheduled = False
        batches: dict[MemoryFeed, list[Delivery]] = defaultdict(list)
        for _ in range(min(len(self.backlog), _BATCH)):
            member = self._member_for(self.backlog[0][1].key)
            if member is None:
                break
            entry = self.backlog.popleft()
            self.bytes -= entry[2]
            batches[member].append(member.take(entry))
        else:
            self.wake()
        for member, deliveries in batches.items():
            member.receiver.receive(deliveries)

    def _member_for(self, key: bytes | None) -> "MemoryFeed | None":
        if key in self.owners:
            owner = self.owners[key]
            return owner if owner.active and owner.has_room() else None
        for _ in self.members:
            self._turn += 1
            member = self.members[self._turn % len(self.members)]
            if member.has_room():
                return member
        return None


class Topic:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self._history: deque[Entry] = deque()
        self._history_bytes = 0
        self._next_position = 0

    @property
    def backlog_bytes(self) -> int:
        return max((group.bytes for group in self.groups.values()), default=self._history_bytes)

    def append(self, messages: Sequence[Message]) -> None:
        entries = [(at, message, message.weigh()) for at, message in enumerate(messages, self._next_position)]
        size = sum([entry[2] for entry in entries])
        self._next_position += len(entries)
        self._history.extend(entries)
        self._history_bytes += size
        for group in self.groups.values():
            group.extend(entries, size)
        # Until the first group comes, the history is the only copy.
        while self.groups and (len(self._history) > _HISTORY or self._history_bytes > _HISTORY_BYTES):
            self._history_bytes -= self._history.popleft()[2]

    def group(self, name: str) -> Group:
        if name not in self.groups:
            self.groups[name] = Group()
            self.groups[name].extend(self._history, self._history_bytes)
        return self.groups[name]


class MemoryFeed:
    def __init__(self, group: Group, source: Source, receiver: Receiver) -> None:
        self.receiver = receiver
        self._group = group
        self._source = source
        self._window = Window(self._finished)
        self._taken: dict[int, Entry] = {}
        self._taken_by_key: dict[bytes, int] = {}
        self.active = True

    @property
    def lag(self) -> int:
        return len(self._group.backlog)

    def has_room(self) -> bool:
        return (
            len(self._taken) < self._source.max_in_flight
            and self._window.bytes < self._source.max_in_flight_bytes
        )

    def take(self, entry: Entry) -> Delivery:
        position, message, size = self._taken[entry[0]] = entry
        key = message.key
        self._window.admit(position, size)
        if key is not None:
            self._taken_by_key[key] = self._taken_by_key.get(key, 0) + 1
            self._group.owners[key] = self
        return MemoryDelivery(
            message.headers, message.body, message.content_type, key, window=self._window, position=position
        )

    def _finished(self, position: int) -> None:
        key = self._taken.pop(position)[1].key
        if key is not None:
            self._taken_by_key[key] -= 1
            if not self._taken_by_key[key]:
                del self._taken_by_key[key], self._group.owners[key]
        self._group.wake()

    async def run(self) -> None:
        self._group.members.append(self)
        self._group.wake()
        try:
            await asyncio.Event().wait()
        finally:
            self._group.members.remove(self)
            self.active = False

    async def close(self) -> None:
        unfinished = list(self._taken.values())
        for position, _, _ in unfinished:
            self._window.finish(position)
        self._group.put_back(unfinished)


class MemorySender:
    max_sends = 1

    def __init__(self, topic: Topic, options: MemoryOptions) -> None:
        self._topic = topic
        self._limit = options.max_backlog_bytes

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        if self._topic.backlog_bytes >= self._limit:
            raise BrokerError(
                f"the backlog in memory has reached {self._limit} bytes: "
                "consume it, or raise options.max_backlog_bytes"
            )
        self._topic.append(messages)
        return {}

    async def close(self) -> None:
        pass


Topics = defaultdict[str, Topic]
_SHARED: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, Topics]] = WeakKeyDictionary()
_IN_USE: WeakKeyDictionary["MemoryConnector", asyncio.AbstractEventLoop] = WeakKeyDictionary()


class MemoryConnector:
    """Bridges with the same `memory://name` on one event loop share a broker. `private` is never shared."""

    Options: ClassVar[type[Table]] = MemoryOptions
    binding: ClassVar[Binding] = Binding("ce_")

    def __init__(self, url: BrokerUrl, options: MemoryOptions) -> None:
        self._url = url
        self._options = options
        self._private: Topics = defaultdict(Topic)

    @property
    def topics(self) -> Topics:
        if self._url == PRIVATE_MEMORY:
            return self._private
        brokers = _SHARED.setdefault(asyncio.get_running_loop(), {})
        return brokers.setdefault(self._url.hosts, defaultdict(Topic))

    async def ping(self) -> None:
        loop = asyncio.get_running_loop()
        if self._url != PRIVATE_MEMORY:
            for other, its_loop in list(_IN_USE.items()):
                if other._url.hosts == self._url.hosts and its_loop is not loop and its_loop.is_running():
                    raise SettingsError(
                        f"{self._url} is in use on another event loop, which would not get these events: "
                        "start both bridges with `async with` on one loop, or both with `bridge.blocking`"
                    )
            _IN_USE[self] = loop

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> MemorySender:
        return MemorySender(self.topics[address], self._options)

    async def subscribe(self, source: Source, receiver: Receiver) -> MemoryFeed:
        return MemoryFeed(self.topics[source.address].group(source.group), source, receiver)

    async def close(self) -> None:
        _IN_USE.pop(self, None)
