"""The CloudEvents NATS binding: headers as in HTTP, with attribute values percent-encoded."""

import re
import string
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from nats.aio.msg import Msg

from flowbridge.cache import BoundedCache
from flowbridge.wire import Binding, Message

NATS = Binding("ce-", content_type_header="Content-Type", key_header="flowbridge-key")

_SAFE_IN_VALUES = string.punctuation.replace('"', "").replace("%", "")
_SAFE_IN_NAMES = "!#$&'*+^`|"
_is_safe = re.compile(r"[!#$&-~]*").fullmatch
_is_attribute = re.compile(r"(?i)ce[-_]|cloudevents[:_]").match

_WRITTEN = BoundedCache(lambda name: (quote(name, _SAFE_IN_NAMES), bool(_is_attribute(name))))
_READ = BoundedCache(lambda name: (unquote(name), bool(_is_attribute(unquote(name)))))


def write(message: Message) -> dict[str, str]:
    headers = {}
    for given, value in message.headers:
        name, is_attribute = _WRITTEN[given]
        if type(value) is str and (not is_attribute or _is_safe(value)):
            headers[name] = value
        elif value is not None:
            headers[name] = quote(value if isinstance(value, bytes) else str(value), _SAFE_IN_VALUES)
    if message.content_type and "ce-specversion" in headers:
        headers["ce-datacontenttype"] = quote(message.content_type, _SAFE_IN_VALUES)
    return headers


def read(message: Msg) -> tuple[list[tuple[str, Any]], bytes, None, bytes | None]:
    """The fields of a `Message`."""
    headers = []
    for given, value in (message.headers or {}).items():
        name, is_attribute = _READ[given]
        headers.append((name, _unescape(value) if is_attribute and ("%" in value or '"' in value) else value))
    return headers, message.data, None, NATS.key_in(message.headers)


def _unescape(value: str) -> bytes:
    """As bytes, so that what is not UTF-8 is an invalid event, and stays whole in its dead letter."""
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = re.sub(r"\\(.)", r"\1", value[1:-1])
    return unquote_to_bytes(value)
