"""Reads streams outside any group. A replay goes to a subject that only the failed group reads."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf

from nats.js.api import StreamInfo
from nats.js.errors import NotFoundError

from flowbridge.connectors.inspection import Place, Seen, State, groups_among, until_created
from flowbridge.connectors.nats import headers
from flowbridge.connectors.nats.connection import Connection
from flowbridge.connectors.nats.cursor import Cursor
from flowbridge.connectors.nats.lease import Checkpoints, Lease
from flowbridge.connectors.nats.sender import NatsSender
from flowbridge.connectors.nats.streams import ensure_stream, find_stream, replay_subject
from flowbridge.connectors.waves import InWaves
from flowbridge.errors import BrokerError, describe
from flowbridge.settings import MIB
from flowbridge.wire import Message

_PULL = 500, 8 * MIB


class NatsInspector:
    keeps_history = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def state(self, place: Place) -> State:
        can_create = self._connection.options.declare
        if place.group is None:
            held = await self._unread(place.address, {})
            return State(held is not None, can_create, held)
        lease = await Lease.find(self._connection, place.address, place.group)
        checkpoints, is_held = await lease.look() if lease else ({}, False)
        letters = await self._unread(str(place.dead_letter), {}) or 0
        if (backlog := await self._unread(place.address, checkpoints)) is not None:
            backlog += await self._unread(replay_subject(place.address, place.group), checkpoints) or 0
        return State(backlog is not None, can_create, backlog, letters, is_held)

    async def _unread(self, subject: str, checkpoints: Checkpoints) -> int | None:
        if (stream := await find_stream(self._connection, subject)) is None:
            return None
        sequence, _ = checkpoints.get(stream.identity, (0, ""))
        async with Cursor.at(self._connection, stream, sequence) as cursor:
            return cursor.pending

    async def watch(
        self, place: Place, *, from_start: bool, follow: bool, shared: bool, tell: Callable[[str], None]
    ) -> AsyncGenerator[Sequence[Seen], None]:
        find = partial(find_stream, self._connection, place.address)
        if follow:
            from_start |= await until_created(find, place.address, tell)
        if (stream := await find()) is None:
            return
        last = stream.info.state.last_seq
        async with Cursor.at(self._connection, stream, 0 if from_start else last + 1) as cursor:
            yield []
            reached = 0
            while follow or (cursor.pending and reached < last):
                if records := await cursor.read(*_PULL):
                    reached = records[-1].sequence
                    yield [
                        Seen(*headers.read(message), origin={"sequence": str(sequence)})
                        for sequence, message in records
                        if follow or sequence <= last
                    ]

    async def groups(self, address: str) -> list[Place]:
        streams: list[StreamInfo] = []
        while page := await self._connection.jetstream.streams_info(len(streams)):
            streams += page
        subjects = [subject for stream in streams for subject in stream.config.subjects or ()]
        return groups_among(address, subjects)

    @asynccontextmanager
    async def dead_letters(self, place: Place) -> AsyncIterator["_Box"]:
        yield _Box(self, self._connection, place)


class _Box:
    def __init__(self, inspector: NatsInspector, connection: Connection, place: Place) -> None:
        self._inspector = inspector
        self._connection = connection
        self._letters = str(place.dead_letter)
        self._replays = replay_subject(place.address, str(place.group))
        self._sender: InWaves | None = None

    def read(self) -> AsyncIterator[Sequence[Seen]]:
        place = Place(self._letters)
        return self._inspector.watch(place, from_start=True, follow=False, shared=False, tell=lambda _: None)

    async def replay(self, letters: Sequence[Seen], originals: Sequence[Message]) -> None:
        connection = self._connection
        if self._sender is None:
            await ensure_stream(connection, self._replays, for_ever=True)
            self._sender = InWaves(await NatsSender.open(connection, self._replays, copies=True), turn=inf)
        for error in (await self._sender.send(originals)).values():
            raise BrokerError(f"cannot replay to {self._replays!r}: {describe(error)}") from error
        stream = await ensure_stream(connection, self._letters, for_ever=True)
        for letter in letters:
            with suppress(NotFoundError):
                await connection.jetstream.delete_msg(stream.name, int(letter.origin["sequence"]))
