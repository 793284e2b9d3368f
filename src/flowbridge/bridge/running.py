"""The connections and channels of a bridge, from one start to its stop."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from flowbridge.bridge.handoff import Handoff
from flowbridge.codecs import Codecs
from flowbridge.connectors import Connector
from flowbridge.connectors.link import Link, all_or_name_each, make_connector
from flowbridge.correlation import Correlation
from flowbridge.health import Health
from flowbridge.inbound.channel import IncomingChannel, require_group
from flowbridge.inbound.handlers import Handlers
from flowbridge.outbound.channel import OutgoingChannel
from flowbridge.outbound.publisher import Publisher
from flowbridge.outbound.router import Router
from flowbridge.settings import Channel, Settings
from flowbridge.spi import Decorator, EventPublisher, Formatter, Observer, Service, Wrapper

log = logging.getLogger("flowbridge")


class Wiring:
    """The settings, with a connector for each channel. Channels on the same broker share theirs."""

    def __init__(self, settings: Settings, connector: Connector | None = None) -> None:
        self.settings = settings
        self.incoming = settings.incoming_channels()
        self.outgoing = settings.outgoing_channels()
        self._connectors: list[tuple[Channel, Connector]] = []
        for name, channel in (*self.incoming.items(), *self.outgoing.items()):
            if self.connector(channel) is None:
                self._connectors.append((channel, connector or make_connector(name, channel)))

    def connector(self, channel: Channel) -> Connector | None:
        for other, connector in self._connectors:
            if (other.url, other.options) == (channel.url, channel.options):
                return connector
        return None


class Extensions:
    """What users have added in code. It outlasts a stop."""

    def __init__(self, wiring: Wiring) -> None:
        settings = wiring.settings
        self.handlers = {name: Handlers() for name in wiring.incoming}
        self.publishers: dict[str, list[EventPublisher]] = {name: [] for name in wiring.outgoing}
        self.replaced: set[str] = set()
        self.router = Router(settings, wiring.outgoing)
        self.codecs = Codecs()
        self.wrappers: dict[str, Wrapper] = {}
        self.formatters: dict[str, Formatter] = {}
        self.observer: Observer | None = None
        self.services: list[tuple[Service, Callable[[], object]]] = []
        self.decorators: list[Decorator] = [Correlation(settings.instance_attribute, settings.task_attribute)]


class Running:
    def __init__(self, wiring: Wiring, extensions: Extensions) -> None:
        settings = wiring.settings
        for name, channel in wiring.incoming.items():
            if extensions.handlers[name].count:
                require_group(name, channel)
        self.loop = asyncio.get_running_loop()
        self.handoff = Handoff(self.loop)
        self.process = os.getpid()
        self._wiring = wiring
        self._publishers = extensions.publishers
        self._services = extensions.services
        self._started_services = AsyncExitStack()
        self._links: dict[Connector, Link] = {}
        self.incoming = {
            name: IncomingChannel(
                name,
                channel,
                extensions.handlers[name],
                self._link(channel),
                settings.instance_attribute,
                extensions.wrappers.get(name),
                extensions.codecs,
                extensions.observer,
            )
            for name, channel in wiring.incoming.items()
        }
        outgoing = self._outgoing = {
            name: OutgoingChannel(
                channel,
                None if name in extensions.replaced else self._link(channel),
                extensions.publishers[name],
                settings.instance_attribute,
                extensions.formatters.get(name),
            )
            for name, channel in wiring.outgoing.items()
        }
        self._outlets = {name: channel.outlet for name, channel in outgoing.items() if channel.outlet}
        self.publisher = Publisher(outgoing, extensions.router, extensions.observer)
        self.publishing = False

    def on_its_loop(self, call: Coroutine[Any, Any, None]) -> Awaitable[None]:
        """Lets code on another event loop call the bridge."""
        if asyncio.get_running_loop() is self.loop:
            return call
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))

    def _link(self, channel: Channel) -> Link:
        connector = self._wiring.connector(channel)
        assert connector
        return self._links.setdefault(connector, Link(connector, channel.url, channel.connect_timeout))

    async def start(self) -> None:
        await all_or_name_each(link.connect() for link in self._links.values())
        await all_or_name_each(
            [outlet.open() for outlet in self._outlets.values()]
            + [channel.open() for channel in self.incoming.values()]
        )
        self.publishing = True
        for service, _ in self._services:
            await self._started_services.enter_async_context(service())
        for channel in self.incoming.values():
            channel.start()

    async def stop(self) -> None:
        await asyncio.gather(*(channel.stop() for channel in self.incoming.values()))
        try:
            await self._started_services.aclose()
        except Exception:
            log.exception("a service failed to stop")
        self.publishing = False  # not sooner: the last handlers may publish
        await asyncio.gather(*(channel.close() for channel in self._outgoing.values()))
        for publisher in _each_once(self._publishers):
            try:
                await asyncio.wait_for(publisher.close(), self._wiring.settings.publish_timeout)
            except Exception:
                log.exception("the publisher %r failed to close", publisher)
        await asyncio.gather(*(link.close() for link in self._links.values()))

    def health(self) -> Health:
        return Health(
            running=self.publishing,
            incoming={name: channel.health() for name, channel in self.incoming.items()},
            outgoing={name: outlet.health() for name, outlet in self._outlets.items()},
        )


def _each_once(publishers: Mapping[str, Sequence[EventPublisher]]) -> Iterable[EventPublisher]:
    return {id(publisher): publisher for each in publishers.values() for publisher in each}.values()
