"""Connects any workflow engine to a message broker with CloudEvents."""

from flowbridge.bridge import Bridge
from flowbridge.correlation import workflow_context
from flowbridge.errors import (
    BrokerError,
    DoNotRetry,
    FlowbridgeError,
    InvalidEvent,
    MessageRefused,
    NotRunning,
    PublishError,
    RetryLater,
    SettingsError,
)
from flowbridge.event import Event
from flowbridge.health import Health
from flowbridge.settings import Settings
from flowbridge.spi import EventConsumer, EventPublisher, Subscription

__all__ = [
    "Bridge",
    "BrokerError",
    "DoNotRetry",
    "Event",
    "EventConsumer",
    "EventPublisher",
    "FlowbridgeError",
    "Health",
    "InvalidEvent",
    "MessageRefused",
    "NotRunning",
    "PublishError",
    "RetryLater",
    "Settings",
    "SettingsError",
    "Subscription",
    "workflow_context",
]
