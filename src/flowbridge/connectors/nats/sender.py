"""Publishes to one subject, and counts JetStream's confirmations."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Self

from nats.aio.msg import Msg
from nats.errors import BadHeaderError

from flowbridge.connectors.nats import headers
from flowbridge.connectors.nats.connection import Connection
from flowbridge.errors import BrokerError, BrokerFull, MessageRefused
from flowbridge.wire import Message

_STREAM_IS_FULL = 10077


@dataclass
class _Call:
    unanswered: set[int]
    errors: dict[int, Exception] = field(default_factory=dict)
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def answer(self, index: int, error: Exception | None) -> None:
        if error is not None and index in self.unanswered:
            self.errors[index] = error
        self.unanswered.discard(index)
        if not self.unanswered:
            self.done.set()


class NatsSender:
    max_sends = 1

    def __init__(self, connection: Connection, subject: str, copies: bool) -> None:
        self._connection = connection
        self._subject = subject
        self._copies = copies
        self._inbox = connection.client.new_inbox()
        self._calls: dict[str, _Call] = {}
        self._numbers = count()

    @classmethod
    async def open(cls, connection: Connection, subject: str, *, copies: bool) -> Self:
        """`copies` is for messages that others wrote."""
        sender = cls(connection, subject, copies)
        await connection.client.subscribe(f"{sender._inbox}.*.*", cb=sender._answered)
        return sender

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        inbox = f"{self._inbox}.{next(self._numbers)}"
        call = self._calls[inbox] = _Call(set(range(len(messages))))
        try:
            await self._connection.unless_lost(self._publish(messages, inbox, call))
        except Exception as error:
            return call.errors | dict.fromkeys(call.unanswered, error)
        finally:
            del self._calls[inbox]
        return call.errors

    async def _publish(self, messages: Sequence[Message], inbox: str, call: _Call) -> None:
        publish = self._connection.client.publish
        for index, message in enumerate(messages):
            try:
                await publish(self._subject, message.body or b"", f"{inbox}.{index}", self._headers(message))
            except MessageRefused as error:
                call.answer(index, error)
            except (BadHeaderError, UnicodeError) as error:
                call.answer(index, MessageRefused(f"NATS cannot carry its headers: {error}"))
        await call.done.wait()

    def _headers(self, message: Message) -> dict[str, str] | None:
        written = headers.write(message)
        if self._copies:  # the server obeys these, and would drop a copy as a duplicate, or purge by it
            written = {
                f"dead-letter-{name.lower()}" if name.lower().startswith("nats-") else name: value
                for name, value in written.items()
            }
        limit = self._connection.client.max_payload
        if message.weigh() > limit // 8 and _size(written) + len(message.body or b"") > limit:
            raise MessageRefused(f"it is larger than the server's max_payload of {limit} bytes")
        return written or None

    async def _answered(self, answer: Msg) -> None:
        inbox, _, index = answer.subject.rpartition(".")
        if (call := self._calls.get(inbox)) is None:
            return
        if answer.data.startswith(b'{"stream":'):
            call.answer(int(index), None)
        elif answer.data.startswith(b'{"error":'):
            call.answer(int(index), _error(**json.loads(answer.data)["error"]))
        elif not answer.data and answer.headers:  # anything else is from some other subscriber
            call.answer(int(index), BrokerError(f"no stream takes {self._subject!r} now"))

    async def close(self) -> None:
        await self._connection.close()


def _size(written: dict[str, str]) -> int:
    """The client checks the body alone. With the headers past the limit, the server would hang up."""
    lines = ["NATS/1.0", *(f"{name}: {value}" for name, value in written.items()), "", ""]
    return len("\r\n".join(lines).encode()) if written else 0


def _error(code: int, err_code: int = 0, description: str = "", **_: object) -> BrokerError:
    kind = BrokerFull if err_code == _STREAM_IS_FULL else MessageRefused if code == 400 else BrokerError
    return kind(f"the stream did not accept it: {description}")
