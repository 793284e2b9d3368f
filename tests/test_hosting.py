import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI
from faststream import FastStream
from faststream.asgi import AsgiFastStream
from faststream.kafka import KafkaBroker
from faststream.rabbit import RabbitBroker, RabbitExchange, RabbitQueue

from flowbridge import Bridge, Event, wire
from flowbridge.hosting import attach, decoder, parser
from flowbridge.testing.contract import Site, numbered, until


async def statuses(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        return [(await client.get(path)).status_code for path in ("/livez", "/readyz")]


async def test_fastapi_runs_the_bridge_inside_its_own_lifespan(monkeypatch):
    bridge, seen = Bridge(), []

    @asynccontextmanager
    async def lifespan(app):
        seen.append(bridge.health().running)
        yield {"pool": 1}
        seen.append(bridge.health().running)

    attach(app := FastAPI(lifespan=lifespan), bridge)
    assert await statuses(app) == [503, 503]
    async with app.router.lifespan_context(app) as state:
        assert (state, await statuses(app)) == ({"pool": 1}, [200, 200])
        monkeypatch.setattr(
            "flowbridge.connectors.memory.MemoryConnector.ping", lambda self: asyncio.sleep("away")
        )
        await until(lambda: not bridge.health().ok)
        assert await statuses(app) == [200, 503]
    assert seen == [False, False]


@pytest.mark.parametrize("kind", [FastStream, AsgiFastStream])
@pytest.mark.parametrize("name", ["kafka", "amqp"])
async def test_faststream_runs_the_bridge_and_its_own_subscriber_gets_an_event(url_of, name, kind):
    site = Site(url_of(name))
    bridge, received, [sent] = site.bridge(), [], numbered(1)
    if site.url.startswith("kafka"):
        await site.send(
            wire.Message(
                [*(message := wire.encode(sent)).headers, ("null", None), ("raw", b"\xff")], message.body
            )
        )
        broker = KafkaBroker(site.url.removeprefix("kafka://"), logger=None)
        subscribe = broker.subscriber(
            site.address, auto_offset_reset="earliest", parser=parser, decoder=decoder
        )
    else:
        await site.publish([])
        broker, queue = (
            RabbitBroker(site.url, logger=None),
            RabbitQueue(site.address, exclusive=True, durable=False, routing_key="#"),
        )
        subscribe = broker.subscriber(
            queue, RabbitExchange(site.address, declare=False), parser=parser, decoder=decoder
        )

    @subscribe
    async def handle(event: Event):
        received.append(event)

    app, at_shutdown = kind(broker, logger=None), []
    app.on_shutdown(lambda: at_shutdown.append(bridge.health().running))
    attach(app, bridge)
    await app.start()
    try:
        await bridge.publish(sent)
        await until(lambda: len(received) == 1 + site.url.startswith("kafka"))
        if kind is AsgiFastStream:
            assert await statuses(app) == [200, 200]
    finally:
        await app.stop()
    assert (set(received), received[0].data, at_shutdown) == ({sent}, 0, [False])
