"""`flowbridge check`"""

import asyncio
from dataclasses import replace
from typing import Any

import click

from flowbridge.bridge import Bridge
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, Options, connected, place_of, shared_options
from flowbridge.connectors.inspection import Inspectable, Inspector, Place, State
from flowbridge.errors import FlowbridgeError, SettingsError
from flowbridge.settings import Channel

_COLUMNS = ("channel", "direction", "broker", "address", "group", "backlog", "dead_letters", "status")


@click.command("check")
@shared_options
async def command(options: Options) -> int:
    """Validate the settings, reach each broker, and show the channels.

    It creates nothing. For an outgoing channel, the backlog is that of its slowest group.
    """
    settings = Bridge(options.settings()).settings
    directions: dict[str, Any] = {"in": settings.incoming_channels(), "out": settings.outgoing_channels()}
    looks = [
        _look(name, way, each) for way, channels in directions.items() for name, each in channels.items()
    ]
    with output.progress() as progress:
        progress.add_task("reaching the brokers", total=None)
        rows = await asyncio.gather(*looks)
    if options.as_json:
        for row in rows:
            output.write_json(row)
    else:
        cells = [([row[column] for column in _COLUMNS], _style(row)) for row in rows]
        output.print_table([column.replace("_", " ") for column in _COLUMNS], cells)
        for error in dict.fromkeys(row["error"] for row in rows if row["error"]):
            output.note(f"error: {error}", "red")
    return 0 if all(row["ok"] for row in rows) else FAILED


def _style(row: dict[str, Any]) -> str:
    return "red" if not row["ok"] else "yellow" if row["status"].startswith("no ") else ""


async def _look(name: str, direction: str, channel: Channel) -> dict[str, Any]:
    place = place_of(channel)
    row: dict[str, Any] = dict.fromkeys((*_COLUMNS, "error")) | {
        "channel": name,
        "direction": direction,
        "broker": channel.url.redacted,
        "address": place.address,
        "group": place.group,
        "ok": True,
    }
    if channel.url.scheme == "memory":
        return row | {"status": "in memory"}
    try:
        async with connected(name, channel) as connector, asyncio.timeout(channel.connect_timeout):
            if not isinstance(connector, Inspectable):
                return row | {"status": "reachable"}
            inspector = connector.inspector()
            state = await (inspector.state(place) if direction == "in" else _as_read(inspector, place))
    except SettingsError:
        raise
    except FlowbridgeError as error:
        return row | {"ok": False, "status": "unreachable", "error": str(error)}
    row |= {"backlog": state.backlog, "dead_letters": state.dead_letters}
    if direction == "in" and place.group is None:
        return row | {"status": "needs `service` to consume"}
    if not (state.exists or state.can_create):
        return row | {
            "ok": False,
            "status": "missing",
            "error": f"{name!r} is missing, and may not be created",
        }
    if state.exists and state.is_read is False:
        return row | {"status": "no consumer" if direction == "in" else "no known group reads it"}
    return row | {"status": "ok" if state.exists else "not created yet"}


async def _as_read(inspector: Inspector, place: Place) -> State:
    """An outgoing address, with the backlog of its slowest group, or else what waits for a first one."""
    state, groups = await inspector.state(place), await inspector.groups(place.address)
    if not groups:
        return replace(state, is_read=not state.backlog)
    try:
        backlog = max([each.backlog or 0 for each in await asyncio.gather(*map(inspector.state, groups))])
    except Exception:  # a producer need not be allowed to see other services' groups
        backlog = None
    return replace(state, backlog=backlog)
