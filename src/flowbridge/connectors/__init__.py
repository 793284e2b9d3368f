"""Connectors move messages to and from one kind of broker. Everything else is written above them."""

from flowbridge.connectors.protocol import Connector, Delivery, Feed, Receiver, Sender, Source
from flowbridge.connectors.window import Window

__all__ = ["Connector", "Delivery", "Feed", "Receiver", "Sender", "Source", "Window"]
