"""`flowbridge asyncapi`"""

import json
import re
from collections.abc import Callable
from typing import Any

import click

from flowbridge.bridge import Bridge
from flowbridge.cli.common import Options, shared_options
from flowbridge.cli.loading import load_bridge
from flowbridge.event import protobuf
from flowbridge.settings import Channel, Incoming


@click.command("asyncapi")
@click.argument("target", metavar="[MODULE:BRIDGE]", required=False)
@click.option("--version", default="0.1.0", show_default=True, help="The version of your service.")
@shared_options
async def command(options: Options, target: str | None, version: str) -> None:
    """Print an AsyncAPI 3 document of the channels, with the payloads of a module's typed handlers."""
    print(json.dumps(_document(load_bridge(target, options), version), indent=None if options.as_json else 2))


def _document(bridge: Bridge, version: str) -> Any:
    from faststream.specification import AsyncAPI

    settings, brokers, addresses = bridge.settings, dict[str, Any](), dict[str, str]()

    def describe(name: str, channel: Channel, type_: str, kind: Any = None) -> None:
        broker = brokers.setdefault(channel.url.redacted, _broker(channel))
        title = f"{name}.{'in' if isinstance(channel, Incoming) else 'out'}"
        title += "" if type_ == "*" else "." + re.sub(r"[^\w.-]", "_", type_, flags=re.ASCII)
        kinds = "any type" if type_ == "*" else f"the type {type_}"
        _declare(
            broker, channel, kind, title=title, description=f"CloudEvents of {kinds} on the channel {name}."
        )
        addresses[title] = channel.address

    for name, incoming in settings.incoming_channels().items():
        payloads: dict[str, Any] = {}
        for subscription in bridge.subscriptions(name):
            payloads[subscription.type] = payloads.get(subscription.type) or subscription.data_type
        for type_ in payloads or incoming.types or ["*"]:
            describe(name, incoming, type_, payloads.get(type_))
    for name, outgoing in settings.outgoing_channels().items():
        for type_ in outgoing.types or ["*"]:
            describe(name, outgoing, type_)
    specification = AsyncAPI(*brokers.values(), title=settings.service or "flowbridge", version=version)
    document = specification.to_specification().to_jsonable()
    for title, described in document["channels"].items():
        described["address"] = addresses[title]
    for message in document["components"]["messages"].values():
        message.pop("correlationId", None)  # a header of FastStream's own
    return document


def _broker(channel: Channel) -> Any:
    """It is never started. Memory and other brokers are described as Kafka is, under their own protocol."""
    url = channel.url
    if url.scheme in ("amqp", "amqps"):
        from faststream.rabbit import RabbitBroker

        return RabbitBroker(url.redacted, specification_url=url.redacted)
    from faststream.kafka import KafkaBroker

    return KafkaBroker(url.hosts.split(",") if url.hosts else "localhost", protocol=url.scheme)


def _declare(broker: Any, channel: Channel, kind: Any, **labels: Any) -> None:
    from faststream.rabbit import ExchangeType, RabbitBroker, RabbitExchange, RabbitQueue

    exchange = RabbitExchange(channel.address, ExchangeType.TOPIC, durable=True)
    match channel, broker:
        case Incoming(group=group), RabbitBroker():
            queue = RabbitQueue(channel.options.get("queue") or f"{channel.address}.{group}", routing_key="#")
            broker.subscriber(queue, exchange, **labels)(_taking(kind))
        case Incoming(group=group), _:
            broker.subscriber(channel.address, group_id=group, **labels)(_taking(kind))
        case _, RabbitBroker():
            broker.publisher(exchange=exchange, persist=True, schema=Any, **labels)
        case _:
            broker.publisher(channel.address, schema=Any, **labels)


def _taking(kind: Any) -> Callable[..., Any]:
    async def handle(data: Any) -> None: ...

    handle.__annotations__["data"] = bytes if protobuf.is_message_class(kind) else kind or Any
    return handle
