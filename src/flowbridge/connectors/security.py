"""The TLS and login options that connectors share."""

import ssl
from copy import copy
from pathlib import Path
from typing import Any

from pydantic import SecretStr, field_validator

from flowbridge.errors import SettingsError, describe
from flowbridge.settings import BrokerUrl, Table


class Tls(Table):
    """The broker's certificate and host name are always verified."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password: SecretStr | None = None

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                # Without a password OpenSSL would prompt for one on the terminal.
                password = self.key_password.get_secret_value() if self.key_password else ""
                context.load_cert_chain(self.cert_file, self.key_file, password)
        except OSError as error:
            files = ", ".join(str(path) for path in (self.ca_file, self.cert_file, self.key_file) if path)
            raise SettingsError(f"cannot load the TLS files {files}: {describe(error)}") from None
        return context


class SecurityOptions(Table):
    tls: Tls | None = None
    username: str | None = None
    password: SecretStr | None = None
    password_file: Path | None = None
    security: Any = None
    """One of FastStream's security objects, in place of the login."""

    @field_validator("tls", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return {"true": {}, "false": None}.get(str(value).lower(), value)

    @field_validator("security")
    @classmethod
    def _from_faststream(cls, value: Any) -> Any:
        from faststream.security import BaseSecurity  # slow to import, so only when it is used

        if value is not None and not isinstance(value, BaseSecurity):
            raise ValueError(
                "expected an object from faststream.security; in a file, use `tls` and `username`"
            )
        return value

    def secured(self, security: Any) -> Any:
        """With a verifying context if it or `tls` asks for TLS. FastStream would ignore either."""
        if security.ssl_context is None and (security.use_ssl or self.tls):
            security = copy(security)
            security.use_ssl, security.ssl_context = True, (self.tls or Tls()).context()
        return security

    def login(self, url: BrokerUrl) -> tuple[str | None, str | None]:
        """Read for each new connection, so that a rotated secret takes effect."""
        username, password = url.login
        if self.password_file:
            password = read_secret(self.password_file)
        elif self.password:
            password = self.password.get_secret_value()
        return self.username or username, password


def read_secret(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise SettingsError(f"cannot read the secret in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"the secret in {path} is not UTF-8") from None
