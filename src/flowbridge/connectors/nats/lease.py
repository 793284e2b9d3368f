"""A group's one record: who reads for it, and how far the group has come.

Each write names the revision that it replaces, so only one member can take the lease, and one that has lost
it cannot move the position.
"""

import asyncio
from time import monotonic
from typing import Self
from urllib.parse import quote

from msgspec import Struct, json
from nats.js.errors import APIError, NotFoundError

from flowbridge.connectors.nats.connection import Connection
from flowbridge.connectors.nats.streams import ensure_stream, find_stream
from flowbridge.errors import BrokerError

RENEWAL_SECONDS = 0.5
"""The most between two writes of a holder."""

_SUBJECTS = "flowbridge.groups"
_POLL = 0.2
_WRONG_REVISION = 10071, 10164

Checkpoints = dict[str, tuple[int, str]]
"""By stream: the first unfinished sequence, and which later ones are finished."""


class _Record(Struct):
    holder: str | None = None
    checkpoints: Checkpoints = {}


class Lease:
    def __init__(self, connection: Connection, stream: str, subject: str, holder: str) -> None:
        self._connection = connection
        self._stream = stream
        self._subject = subject
        self._holder = holder
        self._revision = 0

    @classmethod
    async def open(cls, connection: Connection, address: str, group: str, holder: str) -> Self:
        subject = _subject_of(address, group)
        config = {"name": "flowbridge_groups", "subjects": [f"{_SUBJECTS}.>"], "max_msgs_per_subject": 1}
        stream = await ensure_stream(connection, subject, for_ever=True, **config)
        return cls(connection, stream.name, subject, holder)

    @classmethod
    async def find(cls, connection: Connection, address: str, group: str) -> Self | None:
        stream = await find_stream(connection, _subject_of(address, group))
        return cls(connection, stream.name, stream.subject, "") if stream else None

    async def look(self) -> tuple[Checkpoints, bool]:
        """How far the group has come, and whether a member is seen to renew the lease."""
        record, seen = await self._read(), self._revision
        deadline = monotonic() + 3 * RENEWAL_SECONDS
        while record.holder and self._revision == seen and monotonic() < deadline:
            await asyncio.sleep(_POLL)
            record = await self._read()
        return record.checkpoints, record.holder is not None and self._revision != seen

    async def _read(self) -> _Record:
        try:
            stored = await self._connection.jetstream.get_last_msg(self._stream, self._subject)
        except NotFoundError:
            self._revision = 0
            return _Record()
        self._revision = stored.seq or 0
        return json.decode(stored.data or b"", type=_Record)

    async def _write(self, record: _Record) -> bool:
        expected = {"Nats-Expected-Last-Subject-Sequence": str(self._revision)}
        publishing = self._connection.jetstream.publish(
            self._subject, json.encode(record), self._connection.options.session_timeout / 2, headers=expected
        )
        try:
            self._revision = (await self._connection.unless_lost(publishing)).seq
        except APIError as error:
            if error.err_code not in _WRONG_REVISION:
                raise
            return False
        return True

    async def take(self) -> Checkpoints:
        """Waits until it is free, or its holder has stopped renewing it."""
        seen, since = None, monotonic()
        while True:
            record = await self._read()
            if self._revision != seen:
                seen, since = self._revision, monotonic()
            has_ended = monotonic() - since > self._connection.options.session_timeout
            is_free = has_ended or record.holder in (None, self._holder)
            if is_free and await self._write(_Record(self._holder, record.checkpoints)):
                return record.checkpoints
            await asyncio.sleep(_POLL)

    async def renew(self, checkpoints: Checkpoints) -> None:
        if not await self._write(_Record(self._holder, checkpoints)):
            raise BrokerError("another member of the group has taken over")

    async def release(self, checkpoints: Checkpoints | None) -> None:
        while (record := await self._read()).holder == self._holder:  # a renewal may still be landing
            await self._write(_Record(None, record.checkpoints if checkpoints is None else checkpoints))


def _subject_of(address: str, group: str) -> str:
    return f"{_SUBJECTS}.{address}.{quote(group, '').replace('.', '%2E')}"
