"""RabbitMQ, by AMQP 0-9-1: an address is a topic exchange, and a group is a queue bound to it."""

from dataclasses import replace
from typing import ClassVar

from flowbridge import wire
from flowbridge.connectors.amqp.connection import Connection, lost_as_error, parse_url
from flowbridge.connectors.amqp.feed import AmqpFeed
from flowbridge.connectors.amqp.inspector import AmqpInspector
from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.connectors.amqp.sender import AmqpSender, DeadLetterSender
from flowbridge.connectors.amqp.topology import Topology
from flowbridge.connectors.protocol import Receiver, Source
from flowbridge.settings import BrokerUrl, Table


class AmqpConnector:
    """Each sender and feed has its own connection, so that one that is blocked or broken stops no other."""

    Options: ClassVar[type[Table]] = AmqpOptions
    binding: ClassVar[wire.Binding] = wire.AMQP

    def __init__(self, url: BrokerUrl, options: AmqpOptions) -> None:
        parse_url(url)
        self._url = url
        self._options = options
        self._probe: Connection | None = None

    async def ping(self) -> None:
        try:
            if self._probe is None:
                self._probe = Connection(self._url, self._options)
                async with self._probe.opening():
                    self._probe_channel = await self._probe.channel()
            with lost_as_error():
                await self._probe_channel.basic_qos(prefetch_count=1)
        except BaseException:
            await self.close()
            raise

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> AmqpSender:
        connection = Connection(self._url, self._options)
        async with connection.opening():
            topology = Topology(connection, self._options, address)
            channel = await connection.channel(confirms=True)
            if dead_letters_of is not None:
                await topology.for_dead_letters()
                return DeadLetterSender(connection, channel, address)
            await topology.for_sending()
            return AmqpSender(connection, channel, address, topology.unclaimed)

    async def subscribe(self, source: Source, receiver: Receiver) -> AmqpFeed:
        if not self._options.single_active_consumer:  # or the first replica would take the whole backlog
            source = replace(source, max_in_flight=min(source.max_in_flight, 2 * source.concurrency))
        connection = Connection(self._url, self._options)
        async with connection.opening():
            topology = Topology(connection, self._options, source.address)
            feed = AmqpFeed(connection, topology, await topology.for_group(source.group), source, receiver)
            await feed.open()
            return feed

    def inspector(self) -> AmqpInspector:
        return AmqpInspector(self._url, self._options)

    async def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            await probe.close()
