"""Turns what RabbitMQ delivers into messages, and finished messages into acknowledgements."""

from collections.abc import Callable, Mapping
from typing import Any

from flowbridge.connectors.protocol import Delivery
from flowbridge.connectors.window import Window
from flowbridge.wire.amqp_values import unwrap_amqp_1_0


class AmqpDelivery(Delivery, gc=False, kw_only=True):
    properties: Any

    def origin(self) -> Mapping[str, str]:
        return self.told_apart(origin_of(self.properties, self.event_type))


def origin_of(properties: Any, routing_key: str | None) -> dict[str, str]:
    kept = ("message_id", "correlation_id", "content_encoding", "reply_to")
    origin = {name.replace("_", "-"): getattr(properties, name) for name in kept}
    return {name: value for name, value in {"routing-key": routing_key, **origin}.items() if value}


class Acknowledgements(Window):
    def __init__(self, on_finish: Callable[[], object]) -> None:
        super().__init__(self._finished)
        self.unsent: list[int] = []
        self._notify = on_finish

    def _finished(self, tag: int) -> None:
        self.unsent.append(tag)
        self._notify()

    def take(self) -> list[tuple[int, bool]]:
        """The `(tag, multiple)` pairs to send: one for all before the oldest unfinished, then one each."""
        tags, self.unsent = self.unsent, []
        oldest = self.oldest
        before = [tag for tag in tags if oldest is None or tag < oldest]
        after = [(tag, False) for tag in tags if oldest is not None and tag > oldest]
        return [(max(before), True), *after] if before else after


def body_of(message: Any) -> bytes | None:
    """RabbitMQ hands on an AMQP 1.0 body still encoded."""
    body: bytes = message.body
    return unwrap_amqp_1_0(body) if message.header.properties.message_type == "amqp-1.0" else body
