"""What is particular to RabbitMQ in a channel's `options`."""

from typing import Literal

from pydantic import Field

from flowbridge.connectors.security import SecurityOptions
from flowbridge.settings import Name


class AmqpOptions(SecurityOptions):
    declare: bool = True
    queue: Name | None = None
    queue_type: Literal["quorum", "classic"] = "quorum"
    single_active_consumer: bool = True
    hold_days: float = Field(default=7, ge=0, le=3650)
