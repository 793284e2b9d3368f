"""flowbridge with one feature in use, to set beside flowbridge without it."""

from pydantic import BaseModel

from benchmarks.sides.bridge import Flowbridge
from flowbridge import Event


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
