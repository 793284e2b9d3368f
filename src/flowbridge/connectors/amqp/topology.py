"""The exchanges and queues behind an address. What exists already is used as it is.

Events that no queue wants go, by the alternate exchange, to the queue `<address>:unclaimed`, where the
first group finds them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiormq
from aiormq import spec
from aiormq.exceptions import ChannelAccessRefused, ChannelNotFoundEntity, ChannelPreconditionFailed

from flowbridge.connectors.amqp.connection import Connection
from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.errors import BrokerError, SettingsError

T = TypeVar("T")

_DAY_MS = 24 * 60 * 60 * 1000
# RabbitMQ takes up to a second to save a new quorum queue's name. Killed before that, it loses the
# queue's messages, confirmed ones too.
_QUORUM_SETTLING = 1.2


class Topology:
    def __init__(self, connection: Connection, options: AmqpOptions, address: str) -> None:
        self._connection = connection
        self._options = options
        self._address = address
        self._claim = f"{address}:claim"
        self._groups = f"{address}:groups"
        self._group_arguments = {"x-single-active-consumer": options.single_active_consumer}
        self._channel: aiormq.Channel | None = None
        self.unclaimed = f"{address}:unclaimed" if options.declare and options.hold_days else None

    async def for_sending(self) -> None:
        await self._ensure_queues(self._unclaimed_queue())
        await self._ensure_exchanges()

    async def for_dead_letters(self) -> None:
        await self._ensure_queues({self._address: {}})

    async def for_group(self, group: str) -> str:
        if existing := self._options.queue:  # binding it would copy every event into, say, dead letters
            self.unclaimed = None
            await self._ensure(
                f"queue {existing!r}", lambda channel: channel.queue_declare(existing, passive=True)
            )
            return existing
        queue = self.queue_of(group)
        await self._ensure_queues({queue: self._group_arguments, **self._unclaimed_queue()})
        if self._options.declare:
            await self._ensure_exchanges()
            await self._call(lambda channel: channel.queue_bind(queue, self._address, "#"))
            with suppress(ChannelAccessRefused):
                await self._call(
                    lambda channel: channel.exchange_declare(self._groups, durable=True, auto_delete=True)
                )
                await self._call(lambda channel: channel.queue_bind(queue, self._groups))
        return queue

    def queue_of(self, group: str) -> str:
        return self._options.queue or f"{self._address}.{group}"

    async def has_group(self, known: str | None) -> bool:
        """AMQP cannot list bindings. So each group binds to an exchange that goes with its last binding."""
        if (
            known is not None
            and not self._options.queue
            and await self.length_of(self.queue_of(known)) is not None
        ):
            return True
        return await self.has_exchange(self._groups)

    async def has_exchange(self, name: str) -> bool:
        with suppress(ChannelNotFoundEntity):
            await self._call(lambda channel: channel.exchange_declare(name, passive=True))
            return True
        return False

    async def length_of(self, queue: str | None) -> int | None:
        """How many messages wait in a queue, or None if there is none."""
        found = await self.look_at(queue) if queue else None
        return None if found is None else found.message_count

    async def look_at(self, queue: str) -> spec.Queue.DeclareOk | None:
        with suppress(ChannelNotFoundEntity):
            return await self._call(lambda channel: channel.queue_declare(queue, passive=True))
        return None

    def _unclaimed_queue(self) -> dict[str, dict[str, Any]]:
        arguments = {
            "x-message-ttl": int(self._options.hold_days * _DAY_MS),
            "x-single-active-consumer": True,
        }
        return {self.unclaimed: arguments} if self.unclaimed else {}

    async def _ensure_exchanges(self) -> None:
        arguments = {}
        if unclaimed := self.unclaimed:
            await self._ensure_exchange(unclaimed, "fanout", {})
            await self._call(lambda channel: channel.queue_bind(unclaimed, unclaimed))
            arguments = {"alternate-exchange": unclaimed}
        await self._ensure_exchange(self._address, "topic", arguments)

    async def _ensure_queues(self, queues: dict[str, dict[str, Any]]) -> None:
        created = [await self._ensure_queue(name, arguments) for name, arguments in queues.items()]
        if any(created) and self._options.queue_type == "quorum":
            await asyncio.sleep(_QUORUM_SETTLING)

    async def keeps_redelivering(self, queue: str) -> bool:
        """Whether it is as we would have made it. Only a declaration with the same arguments succeeds."""
        if self._options.declare and not self._options.queue:
            arguments = self._with_type(self._group_arguments)
            with suppress(ChannelPreconditionFailed, ChannelAccessRefused):
                await self._call(
                    lambda channel: channel.queue_declare(queue, durable=True, arguments=arguments)
                )
                return True
        return False

    def _with_type(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = {**arguments, "x-queue-type": self._options.queue_type}
        if self._options.queue_type == "quorum":
            arguments["x-delivery-limit"] = -1  # by default the twentieth redelivery discards the message
        return arguments

    async def _ensure_queue(self, name: str, arguments: dict[str, Any]) -> bool:
        arguments = self._with_type(arguments)
        return await self._ensure(
            f"queue {name!r}",
            lambda channel: channel.queue_declare(name, passive=True),
            lambda channel: channel.queue_declare(name, durable=True, arguments=arguments),
        )

    async def _ensure_exchange(self, name: str, kind: str, arguments: dict[str, Any]) -> None:
        await self._ensure(
            f"exchange {name!r}",
            lambda channel: channel.exchange_declare(name, passive=True),
            lambda channel: channel.exchange_declare(
                name, exchange_type=kind, durable=True, arguments=arguments
            ),
        )

    async def _ensure(
        self,
        what: str,
        check: Callable[[aiormq.Channel], Awaitable[object]],
        declare: Callable[[aiormq.Channel], Awaitable[object]] | None = None,
    ) -> bool:
        """Whether it had to be created."""
        try:
            await self._call(check)
            return False
        except ValueError:
            raise SettingsError(
                f"the {what} has a name that is too long, or that AMQP does not allow"
            ) from None
        except ChannelNotFoundEntity:
            if declare is None:
                raise BrokerError(
                    f"the {what} does not exist: create it, or leave options.queue out"
                ) from None
            if not self._options.declare:
                raise BrokerError(
                    f"the {what} does not exist, and options.declare is false: create it"
                ) from None
            try:
                await self._call(declare)
            except ChannelAccessRefused as error:
                raise BrokerError(f"the {what} does not exist, and this login may not create it") from error
            return True

    async def count_unclaimed(self) -> spec.Queue.DeclareOk:
        name = self.unclaimed
        if name is None:
            return spec.Queue.DeclareOk("", message_count=0, consumer_count=0)
        return await self._call(lambda channel: channel.queue_declare(name, passive=True))

    async def claim(self, queue: str) -> bool:
        """Whether the unclaimed events are this group's, so that two new groups do not split them.

        The claim is an exchange that routes nothing. Only a declaration with the same argument succeeds.
        """
        arguments = {"alternate-exchange": queue}
        try:
            await self._call(
                lambda channel: channel.exchange_declare(self._claim, durable=True, arguments=arguments)
            )
        except ChannelPreconditionFailed:
            return False
        return True

    async def drop_claim(self) -> None:
        if self.unclaimed:
            await self._call(lambda channel: channel.exchange_delete(self._claim))

    async def _call(self, operation: Callable[[aiormq.Channel], Awaitable[T]]) -> T:
        channel, self._channel = self._channel or await self._connection.channel(), None
        result = await operation(channel)
        self._channel = channel  # only now: an error closes the channel
        return result
