"""Publishes persistent, mandatory messages, and waits for their confirms together."""

import asyncio
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from typing import Any
from uuid import uuid4

import aiormq
from aiormq import spec
from aiormq.exceptions import ChannelAccessRefused, DeliveryError, PublishError

from flowbridge.connectors.amqp.connection import Connection, lost_as_error
from flowbridge.errors import BrokerError, BrokerFull, MessageRefused, describe
from flowbridge.tasks import cancel, start_later
from flowbridge.wire import Message

_TOO_LARGE = re.compile(r"larger than (?:configured )?max size (\d+)")
_HEADER_FRAME_OVERHEAD = 20
_MAX_UNCONFIRMED = 256  # more is slower: aiormq goes through all of them for each confirm


@dataclass(slots=True)
class _Call:
    left: int
    errors: dict[int, Exception]
    done: asyncio.Event


class AmqpSender:
    max_sends = 16

    def __init__(
        self, connection: Connection, channel: aiormq.Channel, exchange: str, unclaimed: str | None
    ) -> None:
        self._connection = connection
        self._channel = channel
        self._exchange = exchange
        self._unclaimed = unclaimed
        self._max_header_bytes = connection.client.connection_tune.frame_max - _HEADER_FRAME_OVERHEAD
        self._max_body_bytes: int | None = None
        self._queue: deque[tuple[_Call, int, Message]] = deque()
        self._publishers: set[asyncio.Task[None]] = set()
        # aiormq matches a returned message by its id, and one event may be in flight twice.
        self._message_ids = map(f"{uuid4().hex}-{{}}".format, count())

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        call = _Call(len(messages), {}, asyncio.Event())
        self._queue.extend((call, index, message) for index, message in enumerate(messages))
        # This task is a publisher too, so that a lone message costs no other.
        for _ in range(min(len(messages) - 1, _MAX_UNCONFIRMED - len(self._publishers))):
            self._publishers.add(start_later(self._keep_publishing()))
        await self._publish_next()
        await call.done.wait()
        errors = call.errors
        for error in errors.values():  # an oversized body fails everything in flight with this text
            if limit := _TOO_LARGE.search(str(error)):
                self._max_body_bytes = int(limit[1])
        return {index: self._judge(error, messages[index]) for index, error in errors.items()}

    async def _keep_publishing(self) -> None:
        """aiormq waits for each confirm, so many of these run. Its lock is fair, which keeps the order."""
        while self._queue:
            await self._publish_next()
        self._publishers.discard(asyncio.current_task())

    async def _publish_next(self) -> None:
        call, index, message = self._queue.popleft()
        try:
            with lost_as_error():
                await self._publish(message)
        except Exception as error:
            call.errors[index] = error
        call.left -= 1
        if not call.left:
            call.done.set()

    async def _publish(self, message: Message) -> None:
        body = message.body or b""
        routing_key, headers = self._route(message)
        properties = spec.Basic.Properties(
            content_type=message.content_type,
            headers=headers,
            delivery_mode=2,
            message_id=next(self._message_ids),
        )
        self._check_headers(message, properties)
        for exchange in (self._exchange, self._unclaimed):  # one made by others has no alternate exchange
            if exchange is not None:
                try:
                    await self._channel.basic_publish(
                        body,
                        exchange=exchange,
                        routing_key=routing_key,
                        properties=properties,
                        mandatory=True,
                        wait=False,
                    )
                except PublishError:
                    continue
                return
        raise self._unroutable()

    def _route(self, message: Message) -> tuple[str, dict[str, Any]]:
        return message.event_type or "", dict(message.headers)

    def _check_headers(self, message: Message, properties: spec.Basic.Properties) -> None:
        """Headers that overflow their frame would make the broker close the connection."""
        if self._may_overflow(message) and len(properties.marshal()) > self._max_header_bytes:
            raise MessageRefused(f"its headers take more than the broker's {self._max_header_bytes} bytes")

    def _may_overflow(self, message: Message) -> bool:
        return message.weigh() - len(message.body or b"") > self._max_header_bytes // 2

    def _unroutable(self) -> Exception:
        return MessageRefused(f"no queue is bound to the exchange {self._exchange!r} for this type")

    def _judge(self, error: Exception, message: Message) -> Exception:
        if self._max_body_bytes and len(message.body or b"") > self._max_body_bytes:
            return MessageRefused(f"it is larger than the broker's limit of {self._max_body_bytes} bytes")
        if isinstance(error, DeliveryError):
            return BrokerFull("the broker did not accept it: a queue is full or unavailable")
        if isinstance(error, ChannelAccessRefused):
            return MessageRefused(describe(error))
        if isinstance(error, TypeError | ValueError | OverflowError):
            return MessageRefused(f"AMQP cannot carry its type or headers: {error}")
        return error

    async def close(self) -> None:
        self._queue.clear()
        await cancel(*self._publishers)
        await self._connection.close()


class DeadLetterSender(AmqpSender):
    """Sends straight to a queue, and takes headers of any type, since others wrote them."""

    def __init__(self, connection: Connection, channel: aiormq.Channel, queue: str) -> None:
        super().__init__(connection, channel, "", None)
        self._dead_letter_queue = queue

    def _route(self, message: Message) -> tuple[str, dict[str, Any]]:
        # The broker would route a copy to each queue that CC or BCC names.
        return self._dead_letter_queue, {
            f"dead-letter-{name.lower()}" if name in ("CC", "BCC") else name: _writable(value)
            for name, value in message.headers
        }

    def _may_overflow(self, message: Message) -> bool:
        return True

    def _unroutable(self) -> Exception:
        # Not a refusal: the next sender declares the queue again.
        return BrokerError(f"the queue {self._dead_letter_queue!r} is gone")


def _writable(value: Any) -> Any:
    """pamqp reads some values that it cannot write back, or only with a loss."""
    if isinstance(value, bytes):
        return bytearray(value)
    if isinstance(value, float | Decimal):
        return str(value)
    if isinstance(value, dict):
        return {name: _writable(each) for name, each in value.items()}
    return [_writable(each) for each in value] if isinstance(value, list) else value
