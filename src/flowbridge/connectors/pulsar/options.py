"""What is particular to Pulsar in a channel's `options`."""

import re
import ssl
from pathlib import Path
from typing import Any, Literal

import pulsar
from pydantic import Field, SecretStr

from flowbridge.connectors.security import SecurityOptions, read_secret
from flowbridge.errors import SettingsError
from flowbridge.settings import BrokerUrl, Count

_HOSTS_ALONE = re.compile(r"[^/]*//([^/]*@)?[\w.-]+(:\d{1,5})?(,[\w.-]+(:\d{1,5})?)*/?")


class PulsarOptions(SecurityOptions):
    namespace: str = Field(default="public/default", pattern=r"^[^/]+/[^/]+$")
    subscription_type: Literal["key-shared", "exclusive", "failover", "shared"] = "key-shared"
    prefetch: Count = 500
    hold_days: float = Field(default=7, ge=0)
    token: SecretStr | None = None
    token_file: Path | None = None

    def check(self, url: BrokerUrl) -> None:
        """Refuses what the client would ignore, or would quote in an error."""
        user = self.username or url.login[0]
        password = self.password or self.password_file or url.login[1]
        tls = self.tls
        for wrong, advice in (
            (self.security, "takes no options.security: use `tls`, and `username` or `token`"),
            (tls and tls.key_password, "cannot use options.tls.key_password: give it a key that has none"),
            (tls and tls.key_file and not tls.cert_file, "needs options.tls.cert_file with key_file"),
            (bool(user) != bool(password), "needs both options.username and password or password_file"),
            (user and (self.token or self.token_file), "takes a username or a token, not both"),
            (not _HOSTS_ALONE.fullmatch(url), "takes pulsar://host:port,host:port, with no path or query"),
        ):
            if wrong:
                raise SettingsError(f"the Pulsar connector {advice}")

    def topic(self, address: str) -> str:
        name = address.removeprefix("persistent://")
        if "://" in name:
            raise SettingsError(f"{address!r} is not a persistent topic, so it would lose events")
        return f"persistent://{name}" if "/" in name else f"persistent://{self.namespace}/{name}"

    def client_arguments(self, url: BrokerUrl) -> dict[str, Any]:
        """Read for each new client, so that a rotated secret takes effect."""
        username, password = self.login(url)
        login = None
        if self.token_file:
            login = pulsar.AuthenticationToken(read_secret(self.token_file))
        elif self.token is not None:
            login = pulsar.AuthenticationToken(self.token.get_secret_value())
        elif username:
            login = pulsar.AuthenticationBasic(username, password)
        if self.tls is None:
            return {"service_url": f"pulsar://{url.hosts}", "authentication": login}
        self.tls.context()  # names a file that is missing or wrong, which the client would pass over
        authorities = self.tls.ca_file or ssl.get_default_verify_paths().cafile
        certificate = self.tls.cert_file and str(self.tls.cert_file)
        key = certificate and str(self.tls.key_file or certificate)
        return {
            "service_url": f"pulsar+ssl://{url.hosts}",
            "authentication": login or (certificate and pulsar.AuthenticationTLS(certificate, key)),
            "tls_validate_hostname": True,
            "tls_trust_certs_file_path": authorities and str(authorities),
            "tls_certificate_file_path": certificate,
            "tls_private_key_file_path": key,
        }
