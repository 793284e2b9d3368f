"""Avro payloads in the framing of Confluent's and Apicurio's schema registries."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from enum import Enum
from functools import partial
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from flowbridge.bridge import Bridge
from flowbridge.errors import (
    BrokerError,
    FlowbridgeError,
    InvalidEvent,
    RetryLater,
    SettingsError,
    describe,
    needs_extra,
)
from flowbridge.event import Event
from flowbridge.event.attributes import quote
from flowbridge.event.typed import Reader

with needs_extra("avro"):
    import fastavro
    from confluent_kafka.schema_registry import AsyncSchemaRegistryClient, Schema, SchemaRegistryError
    from fastavro.validation import ValidationError


MEDIA_TYPES = ("application/avro", "avro/binary", "application/vnd.apache.avro+binary", "application/*+avro")

_HEAD = 5  # a zero, then the schema's id
_NO_SUCH_SCHEMA = 40403
_to_plain = TypeAdapter[Any](Any).dump_python


class Avro:
    """Lets a bridge read any Avro payload, and write those of the event types in `schemas`.

    `registry` is a URL, or the configuration of Confluent's client. A schema is a dict or an .avsc file.
    """

    def __init__(
        self,
        bridge: Bridge,
        registry: str | Mapping[str, Any],
        schemas: Mapping[str, Mapping[str, Any] | str | PathLike[str]] | None = None,
        subjects: Mapping[str, str] | None = None,
    ) -> None:
        given = {"url": registry} if isinstance(registry, str) else registry
        self._configuration = {"timeout": bridge.settings.connect_timeout, "max.retries": 0, **given}
        self._schemas = {type_: _load_schema(type_, schema) for type_, schema in (schemas or {}).items()}
        self._subjects = subjects or {}
        self._heads: dict[str, bytes] = {}
        self._readers: dict[int, asyncio.Task[Reader]] = {}
        self._client: AsyncSchemaRegistryClient
        bridge.add_codec(self, *MEDIA_TYPES)
        bridge.add_service(self._run)

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        try:
            self._client = AsyncSchemaRegistryClient.new_client(self._configuration)
        except (ValueError, TypeError, OSError) as error:
            cause = "its url must start with http:// or https://" if "Invalid url" in str(error) else error
            raise SettingsError(f"wrong settings for the schema registry: {cause}") from None
        async with self._client:
            for type_, (text, parsed) in self._schemas.items():
                subject = self._subjects.get(type_) or parsed.get("name") or type_
                self._heads[type_] = b"\0" + (await self._register(subject, text)).to_bytes(4)
            try:
                yield
            finally:
                self._readers.clear()

    async def _register(self, subject: str, text: str) -> int:
        """It looks first, so that a login that may only read is enough for a schema that is there."""
        schema = Schema(text, "AVRO")
        try:
            with suppress(SchemaRegistryError):
                return (await self._client.lookup_schema(subject, schema)).schema_id or 0
            return await self._client.register_schema(subject, schema)
        except Exception as error:
            raise BrokerError(
                f"cannot register {subject!r} with the schema registry: {describe(error)}"
            ) from error

    def write(self, event: Event) -> bytes:
        if event.type not in self._schemas:
            raise InvalidEvent(f"the type {quote(event.type)} has no Avro schema: add it to `schemas`")
        if event.type not in self._heads:
            raise FlowbridgeError(
                "Avro cannot be written before the bridge has started and registered its schemas"
            )
        buffer = BytesIO()
        buffer.write(self._heads[event.type])
        schema, data = self._schemas[event.type][1], _without_enums(_to_plain(event.data, by_alias=True))
        # fastavro's own texts hold the data, and this one is logged.
        try:
            fastavro.validate(data, schema)  # the writer alone would make 12 of 12.99, and True of "false"
            fastavro.schemaless_writer(buffer, schema, data, strict_allow_default=True)
        except ValidationError as error:
            raise InvalidEvent(
                f"the data does not fit its Avro schema: see the field {error.errors[0].field}"
            ) from None
        except (ValueError, TypeError, OverflowError, AttributeError, RecursionError):
            cause = "it has a field that the schema lacks, or a value that is out of range"
            raise InvalidEvent(f"the data does not fit its Avro schema: {cause}") from None
        return buffer.getvalue()

    async def reader(self, body: bytes) -> Reader:
        if len(body) < _HEAD or body[0] or body[1] > 127:
            raise InvalidEvent("the Avro data does not start with a zero and a schema id")
        schema_id = int.from_bytes(body[1:_HEAD])
        if schema_id not in self._readers:
            self._readers[schema_id] = asyncio.create_task(self._fetch_reader(schema_id))
        fetching = self._readers[schema_id]
        try:
            return fetching.result() if fetching.done() else await asyncio.shield(fetching)
        except Exception:
            if self._readers.get(schema_id) is fetching:
                del self._readers[schema_id]
            raise

    async def _fetch_reader(self, schema_id: int) -> Reader:
        try:
            schemas = await self._with_references(await self._client.get_schema(schema_id), set())
        except Exception as error:
            # A bare 404 comes from a proxy or a wrong path, and says nothing about the schema.
            if isinstance(error, SchemaRegistryError) and error.error_code == _NO_SUCH_SCHEMA:
                raise FlowbridgeError(f"the schema registry does not know the id {schema_id}") from None
            raise RetryLater(f"cannot get a schema from the registry: {describe(error)}") from error
        named: dict[str, Any] = {}
        try:
            *_, parsed = [fastavro.parse_schema(json.loads(each.schema_str or ""), named) for each in schemas]
        except Exception:
            raise InvalidEvent(f"the registry's schema {schema_id} is not an Avro schema") from None
        return partial(_read, parsed)

    async def _with_references(self, schema: Schema, seen: set[tuple[str, int]]) -> list[Schema]:
        """Each after those that it names."""
        schemas = []
        for reference in schema.references or ():
            if (version := (str(reference.subject), int(reference.version or 0))) not in seen:
                seen.add(version)
                schemas += await self._with_references(
                    (await self._client.get_version(*version)).schema, seen
                )
        return [*schemas, schema]


def _load_schema(type_: str, schema: Mapping[str, Any] | str | PathLike[str]) -> tuple[str, Any]:
    try:
        text = json.dumps(schema) if isinstance(schema, Mapping) else Path(schema).read_text("utf-8-sig")
        parsed = fastavro.parse_schema(json.loads(text))
    except Exception as error:  # fastavro's errors have no common base
        raise SettingsError(f"cannot load the Avro schema for {type_!r}: {describe(error)}") from None
    if not isinstance(parsed, dict):
        raise SettingsError(f"the Avro schema for {type_!r} must be a JSON object, such as a record")
    return text, parsed


def _without_enums(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_enums(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_without_enums(each) for each in data]
    return data.value if isinstance(data, Enum) else data


def _read(schema: Any, body: bytes | None) -> Any:
    buffer = BytesIO(body or b"")
    buffer.seek(_HEAD)
    try:
        data = fastavro.schemaless_reader(buffer, schema)
    except Exception as error:  # what broken bytes raise depends on where they are broken
        raise InvalidEvent(
            f"the data is not the Avro that its schema says ({type(error).__name__})"
        ) from None
    if buffer.read(1):
        raise InvalidEvent("the data is longer than its Avro schema says")
    return data
