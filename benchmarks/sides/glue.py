"""What a user of FastStream or a raw client writes around the CloudEvents SDK."""

import asyncio
import inspect

from cloudevents.core.bindings import kafka, rabbitmq
from cloudevents.core.formats.json import JSONFormat

JSON = JSONFormat()


def from_kafka(headers, key, value):
    return kafka.from_kafka(kafka.KafkaMessage(dict(headers), key, value), JSON)


def from_rabbitmq(headers, content_type, body):
    return rabbitmq.from_rabbitmq(rabbitmq.RabbitMQMessage(headers or {}, content_type, body), JSON)


def dispatcher(shape, handler):
    """One awaitable for an event. A dict is the fastest way to pick among handlers."""
    if not inspect.iscoroutinefunction(handler):
        return lambda event: asyncio.to_thread(handler, event)
    table = {shape.type_of(number): handler for number in range(shape.types)}
    if shape.handler != "churn":
        return handler if shape.types == 1 else lambda event: table[event.get_type()](event)
    table |= {f"reply.{number}": handler for number in range(10_000)}

    def churn(event):
        number = event.get_data()["number"]
        table.pop(f"reply.{number}", None)
        table[f"reply.{number + 10_000}"] = handler
        return table[event.get_type()](event)

    return churn
