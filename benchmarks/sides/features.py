"""flowbridge with one feature in use, to set beside flowbridge without it."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel

from benchmarks.sides.bridge import Flowbridge
from flowbridge import Event
from flowbridge.telemetry import instrument


class RoutedByType(Flowbridge):
    """Each of the 100 event types has a route."""

    def more_settings(self):
        return {"routes": [{"type": self.shape.type_of(n), "channel": "flow-out"} for n in range(100)]}


class RoutedByKey(Flowbridge):
    """Each event has another key, so no match can be remembered."""

    def more_settings(self):
        routes = [
            {"source": "/shop/*", "partitionkey": f"order-{n:02x}*", "channel": "flow-out"}
            for n in range(100)
        ]
        return {"routes": routes}


class Metered(Flowbridge):
    """Metrics on, and no tracer configured, as with `flowbridge run --port`."""

    def __post_init__(self):
        super().__post_init__()
        instrument(
            self.bridge,
            tracer_provider=self.tracing(),
            meter_provider=MeterProvider([InMemoryMetricReader()]),
        )

    def tracing(self):
        return None


class Traced(Metered):
    """Every span is sampled. None is exported, as that cost is the exporter's."""

    def tracing(self):
        return TracerProvider()


class Line(BaseModel):
    sku: str
    quantity: int
    price: float


class Order(BaseModel):
    number: int
    customer: dict[str, str]
    lines: list[Line]
    currency: str
    total: float
    status: str
    note: str
    gift: bool


class Typed(Flowbridge):
    def consuming(self, handler):
        async def handle(event: Event[Order]):
            assert event.data.lines
            await handler(NOTHING)

        return super().consuming(handle)


class ValidatedByHand(Flowbridge):
    def consuming(self, handler):
        async def handle(event):
            assert Order.model_validate_json(event.body).lines
            await handler(NOTHING)

        return super().consuming(handle)


class ParsedThenValidated(Flowbridge):
    """What reading the data costs without types, with `model_validate_json` on top."""

    def consuming(self, handler):
        async def handle(event):
            assert Order.model_validate_json(event.body).lines
            await handler(event)

        return super().consuming(handle)


NOTHING = Event(type="counted", source="/bench", data=True)
