"""Finds the stream behind a subject, or creates it. What exists already is used as it is."""

import re
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

from nats.js.api import RetentionPolicy, StreamInfo
from nats.js.errors import APIError, NotFoundError

from flowbridge.connectors.nats.connection import Connection
from flowbridge.errors import BrokerError, SettingsError

_DAY = 24 * 60 * 60
_NOT_A_CLUSTER = 10074
_TAKEN = 10058, 10065
_ONE_SUBJECT = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")


class Stream(NamedTuple):
    subject: str
    info: StreamInfo

    @property
    def name(self) -> str:
        return str(self.info.config.name)

    @property
    def identity(self) -> str:
        """A stream that was made anew numbers its messages from one again."""
        return f"{self.subject} {self.info.created}"


def replay_subject(address: str, group: str) -> str:
    return f"{address}.{group}.replay"


async def find_stream(connection: Connection, subject: str) -> Stream | None:
    if not _ONE_SUBJECT.fullmatch(subject):
        raise SettingsError(f"{subject!r} is not a NATS subject without wildcards or spaces")
    jetstream = connection.jetstream
    with suppress(NotFoundError):
        name = await connection.unless_lost(jetstream.find_stream_name_by_subject(subject))
        return Stream(subject, await connection.unless_lost(jetstream.stream_info(name)))
    return None


async def ensure_stream(connection: Connection, subject: str, *, for_ever: bool, **config: Any) -> Stream:
    for_ever |= subject.endswith(".dlq")  # a channel that reads dead letters may be the first to ask
    options, name = connection.options, re.sub(r"[^\w-]", "_", subject)
    config = {"subjects": [subject], "max_age": 0 if for_ever else options.retention_days * _DAY} | config
    # `a.b` and `a_b` want the same name.
    for each in (name, f"{name}-{crc32(subject.encode()):08x}", None):
        if found := await find_stream(connection, subject):
            return _must_keep(found) if for_ever else found
        if not options.declare:
            raise BrokerError(f"no stream has {config['subjects'][0]!r}, and options.declare is false")
        if each is not None:
            await _create(connection, {"name": each} | config)
    raise BrokerError(f"cannot create a stream for {subject!r}: its name or subject is taken")


async def _create(connection: Connection, config: dict[str, Any]) -> None:
    """It returns too if the name or the subject is taken."""
    for replicas in [connection.options.replicas] if connection.options.replicas else [3, 1]:
        try:
            await connection.unless_lost(connection.jetstream.add_stream(**config, num_replicas=replicas))
            return
        except APIError as error:
            if error.err_code in _TAKEN:
                return
            if connection.options.replicas or error.err_code != _NOT_A_CLUSTER:
                raise BrokerError(
                    f"cannot create the stream {config['name']!r}: {error.description}"
                ) from None


def _must_keep(stream: Stream) -> Stream:
    """Under any other policy the server would drop messages that no durable consumer waits for."""
    if stream.info.config.retention != RetentionPolicy.LIMITS:
        raise BrokerError(
            f"the stream {stream.name!r}, which has {stream.subject!r}, needs `limits` retention"
        )
    return stream


async def subjects_for_group(connection: Connection, address: str, group: str) -> list[str]:
    """The address, and where `dlq replay` sends. The group does without that if it may not be created."""
    _must_keep(await ensure_stream(connection, address, for_ever=False))
    replays = replay_subject(address, group)
    if not (connection.options.declare or await find_stream(connection, replays)):
        return [address]
    await ensure_stream(connection, replays, for_ever=True)
    return [address, replays]
