"""Apache Pulsar: an address is a persistent topic, and a group is a subscription."""

from typing import ClassVar

from flowbridge import wire
from flowbridge.connectors.protocol import Receiver, Source
from flowbridge.connectors.pulsar.client import Client
from flowbridge.connectors.pulsar.feed import PulsarFeed
from flowbridge.connectors.pulsar.options import PulsarOptions
from flowbridge.connectors.pulsar.sender import PulsarSender
from flowbridge.settings import BrokerUrl, Table

__all__ = ["PulsarConnector", "PulsarOptions"]

_PING_SECONDS = 4  # the client retries a refused connection for this long before it says so


class PulsarConnector:
    """Each sender and feed has its own client, whose closing also ends whatever was half open."""

    Options: ClassVar[type[Table]] = PulsarOptions
    # CloudEvents has no binding for Pulsar, so the names are those of its Kafka binding.
    binding: ClassVar[wire.Binding] = wire.Binding("ce_", content_type_header="content-type")

    def __init__(self, url: BrokerUrl, options: PulsarOptions) -> None:
        options.check(url)
        self._url = url
        self._options = options
        self._probe: Client | None = None

    async def ping(self) -> None:
        probe, self._probe = self._probe or Client(self._url, self._options, _PING_SECONDS), None
        async with probe.closed_on_error():
            await probe.ping()
        self._probe = probe

    async def sender(self, address: str, *, dead_letters_of: str | None = None) -> PulsarSender:
        async with Client(self._url, self._options).closed_on_error() as client:
            return await PulsarSender.open(client, address, for_dead_letters=dead_letters_of is not None)

    async def subscribe(self, source: Source, receiver: Receiver) -> PulsarFeed:
        async with Client(self._url, self._options).closed_on_error() as client:
            return await PulsarFeed.open(client, source, receiver)

    async def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            await probe.close()
