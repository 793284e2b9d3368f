"""A broker's URL, which may hold a password."""

import re
from typing import Any, Self
from urllib.parse import unquote

from pydantic_core import CoreSchema, core_schema

_SHAPE = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://((?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@\s]*)[^@]*")


class BrokerUrl(str):
    """A string that is shown, by `str`, `repr` or an f-string, without its login and query."""

    def __new__(cls, text: str) -> Self:
        url = super().__new__(cls, text.strip())
        if not _SHAPE.fullmatch(url):
            raise ValueError(
                "expected scheme://[user:password@]host[:port], such as kafka://localhost:9092; "
                "percent-encode any / ? # or @ in a password"
            )
        return url

    def _part(self, name: str) -> str:
        match = _SHAPE.fullmatch(self)
        return (match and match[name]) or ""

    @property
    def scheme(self) -> str:
        return self._part("scheme").lower()

    @property
    def hosts(self) -> str:
        return self._part("hosts")

    @property
    def login(self) -> tuple[str | None, str | None]:
        user, _, password = self._part("login").partition(":")
        return unquote(user) or None, unquote(password) or None

    @property
    def redacted(self) -> str:
        place = self.partition("://")[2].rpartition("@")[2].partition("?")[0]
        # With the host forgotten, what stands in the place of a port is the password.
        return f"{self.scheme}://{re.sub(r':(?![0-9]+(?:[,/]|$)|[0-9a-fA-F:]*])[^,]*', ':***', place)}"

    @property
    def whole(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return self.redacted

    def __format__(self, spec: str) -> str:
        return format(self.redacted, spec)

    def __repr__(self) -> str:
        return repr(self.redacted)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        hide = core_schema.plain_serializer_function_ser_schema(lambda url: url.redacted, when_used="json")
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema(), serialization=hide)
