"""What is particular to Kafka in a channel's `options`."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from aiokafka.abc import AbstractTokenProvider
from pydantic import Field

from flowbridge.connectors.security import SecurityOptions, read_secret
from flowbridge.errors import SettingsError
from flowbridge.settings import BrokerUrl, Count


def _holds_no_secret(record: logging.LogRecord) -> bool:
    return not any(type(argument).__name__.startswith("SaslAuthenticate") for argument in record.args or ())


# At the debug level aiokafka logs each request whole, passwords and tokens included.
logging.getLogger("aiokafka.conn").addFilter(_holds_no_secret)


class KafkaOptions(SecurityOptions):
    declare: bool = True
    partitions: Count = 6
    replication_factor: Count | None = None
    compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None
    session_timeout: float = Field(default=10, ge=1)
    sasl: Literal["plain", "scram-sha-256", "scram-sha-512", "oauth"] | None = None
    token_file: Path | None = None
    token_provider: Callable[[], Awaitable[str]] | None = None

    def security_arguments(self, url: BrokerUrl) -> dict[str, Any]:
        """TLS and SASL, as aiokafka's clients take them."""
        security = self.security or self._security(url)
        if security is None:
            return {}
        from faststream.kafka.security import parse_security

        arguments = parse_security(self.secured(security))
        if arguments.get("sasl_mechanism") == "OAUTHBEARER":
            if not (self.token_provider or self.token_file):
                raise SettingsError("OAuth for Kafka needs options.token_file or options.token_provider")
            arguments["sasl_oauth_token_provider"] = _Tokens(self.token_provider, self.token_file)
        return arguments

    def _security(self, url: BrokerUrl) -> Any:
        username, password = self.login(url)
        oauth = self.sasl == "oauth" or self.token_file or self.token_provider
        if not (self.tls or self.sasl or oauth or username or password):
            return None
        from faststream import security

        context = self.tls.context() if self.tls else None
        if oauth:
            return security.SASLOAuthBearer(context)
        if not (self.sasl or username or password):
            return security.BaseSecurity(context)
        if not (username and password):
            raise SettingsError(
                "SASL for Kafka needs options.username, and options.password or password_file"
            )
        mechanisms = {
            "plain": security.SASLPlaintext,
            "scram-sha-256": security.SASLScram256,
            "scram-sha-512": security.SASLScram512,
        }
        return mechanisms[self.sasl or "scram-sha-512"](username, password, context)


@dataclass
class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    provider: Callable[[], Awaitable[str]] | None
    file: Path | None

    async def token(self) -> str:
        if self.provider:
            return await self.provider()
        assert self.file
        return read_secret(self.file)
