"""Sends messages to one topic, and waits until the broker has persisted each."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from _pulsar import MessageBuilder, Result

from flowbridge.connectors.pulsar import holds
from flowbridge.connectors.pulsar.client import Client, resolve
from flowbridge.errors import BrokerError, MessageRefused
from flowbridge.tasks import cancel, start_later
from flowbridge.wire import Message

_PERSISTED = Result.Ok.value
_REFUSALS = {
    Result.MessageTooBig: "it is larger than the broker's maxMessageSize",
    Result.InvalidMessage: "its headers are not all UTF-8 text",
    Result.TopicTerminated: "the topic is terminated",
}


class PulsarSender:
    max_sends = 64  # a call hands all its messages to the client before it waits

    def __init__(self, client: Client, producer: Any, trimming: asyncio.Task[None] | None) -> None:
        self._client = client
        self._producer = producer
        self._trimming = trimming

    @classmethod
    async def open(cls, client: Client, address: str, *, for_dead_letters: bool) -> Self:
        producer = await client.producer(address)
        if for_dead_letters or client.options.hold_days:
            await holds.place(client, address, holds.DEAD_LETTERS if for_dead_letters else holds.UNCLAIMED)
        return cls(
            client, producer, None if for_dead_letters else start_later(holds.keep_trimming(client, address))
        )

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        if not self._producer.is_connected():  # left to itself, it may wait a minute to connect again
            raise BrokerError("the connection was lost, or the topic has moved to another broker")
        results: dict[int, Any] = {}
        answered = asyncio.get_running_loop().create_future()

        def record(index: int, result: Any, _: object = None) -> None:  # on the client's thread
            results[index] = result
            if len(results) == len(messages):
                resolve(answered, None)

        for index, message in enumerate(messages):
            try:
                built = _build(message)
            except (UnicodeError, TypeError):
                record(index, Result.InvalidMessage)
            else:
                self._producer.send_async(built, partial(record, index))
        if messages:
            await answered
        return {index: _error(result) for index, result in results.items() if int(result) != _PERSISTED}

    async def close(self) -> None:
        await cancel(self._trimming)
        await self._client.close()


def _build(message: Message) -> Any:
    builder = MessageBuilder()
    builder.properties(
        {
            name: value.decode() if type(value) is bytes else str(value)
            for name, value in message.headers
            if value is not None
        }
    )
    if message.body is None:
        builder.set_null_value()
    else:
        builder.content(message.body)
    if message.key:
        builder.partition_key(message.key)
    return builder.build()


def _error(result: Any) -> BrokerError:
    if result in _REFUSALS:
        return MessageRefused(f"Pulsar refused it: {_REFUSALS[result]}")
    return BrokerError(result.name)
