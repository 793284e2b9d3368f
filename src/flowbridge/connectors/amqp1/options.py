"""What is particular to AMQP 1.0 in a channel's `options`."""

from typing import Any

from pydantic import field_validator

from flowbridge.connectors.security import SecurityOptions
from flowbridge.settings import Name


class Amqp1Options(SecurityOptions):
    declare: bool = True
    management: bool = True
    queue: Name | None = None

    @field_validator("security")
    @classmethod
    def _from_faststream(cls, value: Any) -> None:
        if value is not None:
            raise ValueError("FastStream has no AMQP 1.0 broker: use `tls`, `username` and `password`")
