"""Runs a bridge inside a FastAPI, Starlette or FastStream application."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any

from flowbridge import wire
from flowbridge.bridge import Bridge
from flowbridge.event import Event
from flowbridge.wire.amqp_values import unwrap_amqp_1_0


def attach(app: Any, bridge: Bridge, *, liveness: str = "/livez", readiness: str = "/readyz") -> None:
    """Starts the bridge after the application's own start-up, and stops it before its shutdown."""
    probes = {liveness: Probe(bridge, ready=False), readiness: Probe(bridge, ready=True)}
    if hasattr(app, "after_startup"):
        own_stop = app.stop

        async def stop() -> None:  # a hook would come after those that the application has already
            await bridge.stop()
            await own_stop()

        app.after_startup(bridge.start)
        app.stop = stop
        if hasattr(app, "mount"):  # not every FastStream app has HTTP
            for path, probe in probes.items():
                app.mount(path, probe)
        return
    own_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with own_lifespan(app) as state, bridge:
            yield state

    app.router.lifespan_context = lifespan
    for path, probe in probes.items():
        app.router.add_route(path, probe, include_in_schema=False)


class Probe:
    """An ASGI application. A bridge is live while it runs, and ready while every channel is well too."""

    def __init__(self, bridge: Bridge, *, ready: bool) -> None:
        self._bridge = bridge
        self._ready = ready

    async def __call__(self, scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        health = self._bridge.health()
        ok = health.ok if self._ready else health.running
        report = {  # without the errors, which name hosts and events
            "ok": ok,
            "incoming": {name: channel.ok for name, channel in health.incoming.items()},
            "outgoing": {name: channel.ok for name, channel in health.outgoing.items()},
        }
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200 if ok else 503, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(report).encode()})


async def parser(message: Any, original: Callable[[Any], Awaitable[Any]]) -> Any:
    """For a FastStream subscriber. Its own parser drops a Kafka record with a null or binary header."""
    if not hasattr(message, "offset"):
        return await original(message)
    readable = copy(message)
    readable.headers = []
    for name, value in message.headers:
        with suppress(AttributeError, UnicodeDecodeError):
            value.decode()
            readable.headers.append((name, value))
    parsed = await original(readable)
    parsed.raw_message = message
    return parsed


async def decoder(message: Any) -> Event:
    """For a FastStream subscriber on Kafka or RabbitMQ, which then gets an `Event`."""
    raw = message.raw_message
    if hasattr(raw, "offset"):
        return wire.decode(wire.Message(raw.headers, raw.value))
    body = unwrap_amqp_1_0(raw.body) if raw.type == "amqp-1.0" else raw.body
    return wire.decode(wire.Message(list(raw.headers.items()), body, raw.content_type))
