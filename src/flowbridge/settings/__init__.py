"""What can be set, with its defaults."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from flowbridge.errors import SettingsError
from flowbridge.event.attributes import check_name
from flowbridge.settings.routes import Name, Names, Route
from flowbridge.settings.sources import ENV_PREFIX, FILE_VARIABLE, merge, read_environment, read_file
from flowbridge.settings.url import BrokerUrl
from flowbridge.settings.validation import Table, explain

__all__ = [
    "BrokerUrl",
    "Channel",
    "Incoming",
    "Name",
    "Outgoing",
    "Plain",
    "Retry",
    "Route",
    "Settings",
    "Table",
]

FLOW_IN = "flow-in"
FLOW_OUT = "flow-out"
FLOW_LIFECYCLE_OUT = "flow-lifecycle-out"
PRIVATE_MEMORY = BrokerUrl("memory://private")
MIB = 1024 * 1024
_is_login = re.compile("user|password|token|credential|secret|sasl|security").search  # any connector's

AttributeName = Annotated[str, AfterValidator(check_name)]
Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]


class Retry(Table):
    attempts: Count = 5
    delay: float = Field(default=0.2, ge=0)
    max_delay: float = Field(default=30, ge=0)


class Plain(Table):
    """The attributes of the events that wrap a channel's plain messages."""

    type: Name
    source: Name
    datacontenttype: Name | None = None


class Channel(Table):
    """The keys that incoming and outgoing channels share."""

    url: BrokerUrl = PRIVATE_MEMORY
    address: Name = ""
    enabled: bool = True
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    types: Names | None = None
    max_event_bytes: Count = 16 * MIB
    connect_timeout: Seconds = 15
    publish_timeout: Seconds = 30

    @field_serializer("options", when_used="json")
    def _hide(self, options: dict[str, Any]) -> dict[str, str]:
        return dict.fromkeys(options, "***")


class Incoming(Channel):
    group: Name | None = None
    concurrency: Count = 256
    max_in_flight: Count = 10_000
    max_in_flight_bytes: Count = 32 * MIB
    handler_timeout: Seconds = 300
    stop_timeout: Seconds = 20
    retry: Retry = Field(default_factory=Retry)
    dead_letter: Name | None = None
    unmatched: Literal["dead-letter", "skip"] | None = None
    plain: Plain | None = None
    forward: Names | None = None


class Outgoing(Channel):
    mode: Literal["binary", "structured", "plain"] = "binary"
    header_prefix: Literal["ce_", "ce-", "cloudEvents:", "cloudEvents_"] | None = None


C = TypeVar("C", bound=Channel)


class Settings(BaseSettings, Incoming, Outgoing):
    """From arguments, `FLOWBRIDGE_*` variables and a TOML file, in that order of precedence.

    A channel's key at this level is the default for all channels.
    """

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_nested_delimiter="__", validate_default=False, hide_input_in_errors=True
    )

    service: Name | None = None
    lifecycle: bool = True
    lifecycle_prefixes: tuple[Name, ...] = (
        "io.serverlessworkflow.",
        "org.open-workflow-specification.",
        "org.openworkflow.",
    )
    lifecycle_emit_prefix: Annotated[Name, AfterValidator(lambda text: text.rstrip("."))] = (
        "io.serverlessworkflow"
    )
    lifecycle_payloads: bool = False
    instance_attribute: AttributeName = "flowinstanceid"
    task_attribute: AttributeName = "flowtaskid"
    routes: tuple[Route, ...] = ()
    incoming: dict[Name, Incoming] = Field(default_factory=dict)
    outgoing: dict[Name, Outgoing] = Field(default_factory=dict)

    @field_validator("incoming", "outgoing")
    @classmethod
    def _refuse_misspelt_channels(cls, tables: dict[str, Any]) -> dict[str, Any]:
        for name in tables:
            meant = name.lower().replace("_", "-")
            if meant != name and meant in (FLOW_IN, FLOW_OUT, FLOW_LIFECYCLE_OUT):
                raise ValueError(f"{name!r} would be another channel. Did you mean {meant!r}?")
        return tables

    def __init__(self, file: str | os.PathLike[str] | None = None, /, **arguments: Any) -> None:
        file = file or os.environ.get(FILE_VARIABLE) or None
        from_file = {} if file is None else read_file(file)
        channels = [FLOW_IN, FLOW_OUT, FLOW_LIFECYCLE_OUT]
        for layer in (from_file, arguments):
            for tables in (layer.get("incoming"), layer.get("outgoing")):
                channels += map(str, tables) if isinstance(tables, Mapping) else ()
        values = merge(from_file, read_environment(type(self), channels), arguments)
        if file is not None and not from_file and "url" not in values:  # it would fall back on memory
            raise SettingsError(f"the settings file {file} is empty: give it at least a `url`")
        try:
            # Not BaseSettings.__init__: the sources are merged already, and it takes keys as switches.
            self.__pydantic_validator__.validate_python(values, self_instance=self)
        except ValidationError as error:
            raise explain(error, "wrong settings" if file is None else f"wrong settings in {file}") from None

    def all_lifecycle_prefixes(self) -> tuple[str, ...]:
        is_chosen = "lifecycle_emit_prefix" in self.model_fields_set
        return (
            (*self.lifecycle_prefixes, f"{self.lifecycle_emit_prefix}.")
            if is_chosen
            else self.lifecycle_prefixes
        )

    def incoming_channels(self) -> dict[str, Incoming]:
        """Every enabled incoming channel, with all its defaults filled in."""
        channels = {}
        for name, channel in self._resolve({FLOW_IN: Incoming(), **self.incoming}).items():
            if channel.dead_letter == channel.address:
                raise SettingsError(
                    f"the channel {name!r} would read its own dead letters: change `dead_letter`"
                )
            group = channel.group or self.service or ("default" if channel.url.scheme == "memory" else None)
            derived = {
                "group": group,
                "dead_letter": channel.dead_letter or f"{channel.address}.{group}.dlq",
                "unmatched": channel.unmatched or ("dead-letter" if name == FLOW_IN else "skip"),
            }
            channels[name] = channel.model_copy(update=derived)
        return channels

    def outgoing_channels(self) -> dict[str, Outgoing]:
        """Every enabled outgoing channel, with all its defaults filled in."""
        tables = {FLOW_OUT: Outgoing(), FLOW_LIFECYCLE_OUT: Outgoing(), **self.outgoing}
        if not self.lifecycle:
            del tables[FLOW_LIFECYCLE_OUT]
        return self._resolve(tables)

    def _resolve(self, tables: Mapping[str, C]) -> dict[str, C]:
        channels = {}
        for name, table in tables.items():
            inherited = self.model_dump(include=set(type(table).model_fields), exclude_unset=True)
            own = table.model_dump(exclude_unset=True)
            if "url" in own and table.url.scheme.removesuffix("s") != self.url.scheme.removesuffix("s"):
                inherited.pop("options", None)  # they belong to another connector
            elif "url" in own and (table.url.hosts != self.url.hosts or any(table.url.login)):
                options = inherited.get("options", {})  # one broker's login must not go to another
                inherited["options"] = {key: options[key] for key in options if not _is_login(key)}
            channel = type(table).model_validate(merge({"address": name}, inherited, own))
            if channel.enabled:
                channels[name] = channel
        return channels
