"""Reads a subject in order, through a passing consumer that takes no acknowledgements."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, ConsumerInfo, DeliverPolicy

from flowbridge.connectors.nats.connection import Connection
from flowbridge.connectors.nats.streams import Stream
from flowbridge.errors import BrokerError

IDLE_LIMIT = 60.0
"""The server forgets a cursor that is not read for this long."""

_PULL_SECONDS = 2
_ENVELOPE = 4096  # the server counts subjects too


class Record(NamedTuple):
    sequence: int
    message: Msg


class Cursor:
    def __init__(self, connection: Connection, consumer: ConsumerInfo) -> None:
        self.pending = consumer.num_pending or 0
        self._connection = connection
        self._consumer = consumer.stream_name, consumer.name
        self._inbox = connection.client.new_inbox()
        self._arrived: list[Msg] = []
        self._arrival = asyncio.Event()
        self._received = self._asked = 0

    async def _take(self, message: Msg) -> None:
        self._arrived.append(message)
        self._arrival.set()

    async def read(self, max_count: int, max_bytes: int) -> list[Record]:
        """What comes next, or nothing after a quiet while. The limits hold until that much has come."""
        client = self._connection.client
        if not self._asked:
            self._asked, max_bytes = max_count, max(max_bytes, client.max_payload + _ENVELOPE)
            request = {"batch": max_count, "max_bytes": max_bytes, "expires": _PULL_SECONDS * 10**9}
            subject = "$JS.API.CONSUMER.MSG.NEXT.{}.{}".format(*self._consumer)
            await client.publish(subject, json.dumps(request).encode(), self._inbox)
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * _PULL_SECONDS):
                await self._arrival.wait()
        arrived, self._arrived = self._arrived, []
        self._arrival.clear()
        records = [message for message in arrived if message.reply]  # the others say that the pull has ended
        self._received += len(records)
        self._asked = self._asked - len(records) if len(records) == len(arrived) > 0 else 0
        if not records:
            await self._check_nothing_is_missing()
            return []
        last = records[-1].metadata
        self._check(last.sequence.consumer)
        self.pending = last.num_pending
        at = 5 if records[0].reply.count(".") == 8 else 7  # newer servers may add a domain and an account
        return [Record(int(message.reply.split(".")[at]), message) for message in records]

    async def _check_nothing_is_missing(self) -> None:
        info = await self._connection.unless_lost(self._connection.jetstream.consumer_info(*self._consumer))
        self.pending = info.num_pending or 0
        if info.delivered and not self._arrived:
            self._check(info.delivered.consumer_seq)

    def _check(self, sent: int) -> None:
        if sent != self._received:
            raise BrokerError(f"the server sent {sent} messages, and {self._received} came")

    @classmethod
    @asynccontextmanager
    async def at(cls, connection: Connection, stream: Stream, sequence: int) -> AsyncIterator["Cursor"]:
        config = ConsumerConfig(
            description="flowbridge",
            filter_subject=stream.subject,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=max(sequence, 1),
            ack_policy=AckPolicy.NONE,
            inactive_threshold=IDLE_LIMIT,
            mem_storage=True,
            num_replicas=1,
        )
        jetstream = connection.jetstream
        cursor = cls(connection, await connection.unless_lost(jetstream.add_consumer(stream.name, config)))
        inbox = await connection.client.subscribe(cursor._inbox, cb=cursor._take, pending_bytes_limit=0)
        try:
            yield cursor
        finally:
            with suppress(Exception):  # it goes by itself, later
                await inbox.unsubscribe()
                await connection.client.publish("$JS.API.CONSUMER.DELETE.{}.{}".format(*cursor._consumer))
