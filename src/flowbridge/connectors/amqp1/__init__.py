"""AMQP 1.0: an address is a multicast address, and a group is a durable queue on it."""

from typing import ClassVar

from flowbridge import wire
from flowbridge.connectors.amqp1.connection import Connection, connecting, host_and_port
from flowbridge.connectors.amqp1.feed import Amqp1Feed
from flowbridge.connectors.amqp1.inspector import Amqp1Inspector
from flowbridge.connectors.amqp1.options import Amqp1Options
from flowbridge.connectors.amqp1.sender import Amqp1Sender
from flowbridge.connectors.amqp1.topology import Topology
from flowbridge.connectors.protocol import Receiver, Source
from flowbridge.connectors.waves import InWaves
from flowbridge.settings import BrokerUrl, Table

__all__ = ["Amqp1Connector", "Amqp1Options"]


class Amqp1Connector:
    """Each sender and feed has its own connection, so that one that is blocked or broken stops no other."""

    Options: ClassVar[type[Table]] = Amqp1Options
    binding: ClassVar[wire.Binding] = wire.AMQP

    def __init__(self, url: BrokerUrl, options: Amqp1Options) -> None:
        host_and_port(url, options)
        self._url = url
        self._options = options
        self._probe: Connection | None = None

    async def ping(self) -> None:
        try:
            if self._probe is None:
                async with connecting(self._url, self._options) as connection:
                    self._probe = connection
            session = await self._probe.begin()
            await self._probe.end(session)
            session.free()  # safe only as it had no links, which proton would free twice
        except BaseException:
            await self.close()
            raise

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> InWaves:
        async with connecting(self._url, self._options) as connection:
            topology = Topology(connection, self._options)
            await topology.for_sending(address)
            await topology.close()
            # When an address starts to page, new messages overtake those on their way to the journal.
            return InWaves(await Amqp1Sender.open(connection, address))

    async def subscribe(self, source: Source, receiver: Receiver) -> Amqp1Feed:
        async with connecting(self._url, self._options) as connection:
            topology = Topology(connection, self._options)
            feed = Amqp1Feed(connection, topology, source, receiver)
            await feed.open(await topology.for_group(source.address, source.group))
            return feed

    def inspector(self) -> Amqp1Inspector:
        return Amqp1Inspector(self._url, self._options)

    async def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            await probe.close()
