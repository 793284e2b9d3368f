"""NATS JetStream: an address is a subject in a stream, which each group reads as a log.

A durable consumer would redeliver behind newer events, and so break the order by key. Instead one member of
a group holds a lease, and records in it how far the group has come.
"""

import logging
from typing import ClassVar
from uuid import uuid4
from weakref import WeakKeyDictionary

from nats.js.errors import ServiceUnavailableError

from flowbridge import wire
from flowbridge.connectors.nats.connection import Connection, NatsOptions, servers_of
from flowbridge.connectors.nats.feed import NatsFeed
from flowbridge.connectors.nats.headers import NATS
from flowbridge.connectors.nats.inspector import NatsInspector
from flowbridge.connectors.nats.lease import Lease
from flowbridge.connectors.nats.sender import NatsSender
from flowbridge.connectors.nats.streams import ensure_stream, subjects_for_group
from flowbridge.connectors.protocol import Receiver, Source
from flowbridge.connectors.waves import InWaves
from flowbridge.errors import BrokerError
from flowbridge.settings import BrokerUrl, Table

__all__ = ["NatsConnector", "NatsOptions"]

log = logging.getLogger("flowbridge")


class NatsConnector:
    Options: ClassVar[type[Table]] = NatsOptions
    binding: ClassVar[wire.Binding] = NATS

    def __init__(self, url: BrokerUrl, options: NatsOptions) -> None:
        servers_of(url)
        self._url = url
        self._options = options
        self._holders: WeakKeyDictionary[Receiver, str] = WeakKeyDictionary()
        self._probe: Connection | None = None

    async def ping(self) -> None:
        try:
            if self._probe is None:
                async with Connection(self._url, self._options).opening() as self._probe:
                    pass
            await self._probe.unless_lost(self._probe.jetstream.account_info())
        except ServiceUnavailableError:
            await self.close()
            raise BrokerError("JetStream is not enabled on this server, or is not ready") from None
        except BaseException:
            await self.close()
            raise

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> InWaves:
        is_for_dead_letters = dead_letters_of is not None
        async with Connection(self._url, self._options).opening() as connection:
            stream = await ensure_stream(connection, address, for_ever=is_for_dead_letters)
            if is_for_dead_letters and stream.info.config.max_age:
                log.warning("dead letters on %r expire, as the stream %r has a max_age", address, stream.name)
            # While a stream elects its leader, it turns one message away and takes the next.
            return InWaves(await NatsSender.open(connection, address, copies=is_for_dead_letters))

    async def subscribe(self, source: Source, receiver: Receiver) -> NatsFeed:
        async with Connection(self._url, self._options).opening() as connection:
            subjects = await subjects_for_group(connection, source.address, source.group)
            # A channel that subscribes again is the same holder, and need not wait for its own lease to end.
            holder = self._holders.setdefault(receiver, uuid4().hex)
            lease = await Lease.open(connection, source.address, source.group, holder)
            return NatsFeed(connection, subjects, lease, source, receiver)

    def inspector(self) -> NatsInspector:
        assert self._probe
        return NatsInspector(self._probe)

    async def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            await probe.close()
