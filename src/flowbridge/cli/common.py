"""What the commands share: their options, their errors, and their way to a broker."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from flowbridge.cli import output
from flowbridge.connectors import Connector
from flowbridge.connectors.inspection import Inspectable, Inspector, Place
from flowbridge.connectors.link import Link, make_connector
from flowbridge.errors import FlowbridgeError, InvalidEvent, SettingsError, describe, suggest
from flowbridge.settings import Channel, Incoming, Settings

FAILED, WRONG_INPUT, INTERRUPTED, CUT_OFF = 1, 2, 130, 141


@dataclass(frozen=True)
class Options:
    config: str | None
    as_json: bool

    def settings(self) -> Settings:
        return Settings(self.config)


def shared_options(function: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Makes a click callback of a coroutine function that takes `Options`, and returns an exit code."""

    @click.option("-c", "--config", metavar="FILE", help="The settings. FLOWBRIDGE_* variables override it.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
    @wraps(function)
    def callback(config: str | None, as_json: bool, **arguments: Any) -> None:
        for library in ("aiokafka", "aiormq", "asyncio"):  # they log what we are about to report in one line
            logging.getLogger(library).addHandler(logging.NullHandler())
        sys.stdout.reconfigure(encoding="utf-8" if as_json else None, errors="backslashreplace")  # type: ignore[union-attr]
        try:
            code = asyncio.run(function(Options(config, as_json), **arguments))
        except FlowbridgeError as error:
            output.note(f"error: {error}", "red")
            code = WRONG_INPUT if isinstance(error, SettingsError | InvalidEvent) else FAILED
        except KeyboardInterrupt:
            code = INTERRUPTED
        except BrokenPipeError:  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = CUT_OFF
        sys.exit(code)

    return callback


def find_channel(settings: Settings, name: str, *, incoming: bool = False) -> Channel:
    """The outgoing channel of a name, or else the incoming one."""
    channels: dict[str, Channel] = {**settings.incoming_channels()}
    channels |= {} if incoming else settings.outgoing_channels()
    if name not in channels:
        raise SettingsError(
            f"there is no {'incoming ' * incoming}channel {name!r}. {suggest(name, channels)}"
        )
    return channels[name]


def place_of(channel: Channel) -> Place:
    if isinstance(channel, Incoming) and channel.group is not None:
        return Place(channel.address, channel.group, channel.dead_letter)
    return Place(channel.address)


def refuse_memory(name: str, channel: Channel) -> None:
    if channel.url.scheme == "memory":
        raise SettingsError(
            f"the channel {name!r} is on the memory broker, which no other process can reach: "
            "name a real one with --config or FLOWBRIDGE_URL"
        )


@asynccontextmanager
async def connected(name: str, channel: Channel) -> AsyncIterator[Connector]:
    refuse_memory(name, channel)
    link = Link(make_connector(name, channel), channel.url, channel.connect_timeout)
    try:
        await link.connect()
        yield link.connector
    except (FlowbridgeError, BrokenPipeError):
        raise
    except Exception as error:
        raise FlowbridgeError(f"cannot read {name!r} on {channel.url.redacted}: {describe(error)}") from error
    finally:
        await link.close()


@asynccontextmanager
async def inspecting(name: str, channel: Channel) -> AsyncIterator[Inspector]:
    async with connected(name, channel) as connector:
        if not isinstance(connector, Inspectable):
            raise SettingsError(
                f"the {channel.url.scheme} connector of {name!r} does not support this command"
            )
        yield connector.inspector()
