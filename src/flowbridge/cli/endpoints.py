"""The health and metrics endpoints of `flowbridge run`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import make_asgi_app

from flowbridge.bridge import Bridge
from flowbridge.errors import SettingsError
from flowbridge.hosting import Probe
from flowbridge.telemetry import instrument


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the bridge's, and the probes answer until it has stopped


@asynccontextmanager
async def serving(bridge: Bridge, host: str, port: int) -> AsyncIterator[None]:
    # A module that has set up OpenTelemetry keeps its own providers.
    provider = metrics.get_meter_provider()
    if not isinstance(provider, MeterProvider):
        metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    if not bridge.is_observed:
        instrument(bridge)
    routes: dict[str, Any] = {
        "/livez": Probe(bridge, ready=False),
        "/readyz": Probe(bridge, ready=True),
        "/metrics": make_asgi_app(),
    }

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["path"] in routes:
            await routes[scope["path"]](scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 404})
        await send({"type": "http.response.body"})

    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise SettingsError(f"cannot serve on {host}:{port}: {error.strerror}") from None
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=1
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
