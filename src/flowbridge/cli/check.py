"""`flowbridge check`"""

import asyncio
from typing import Any

import click

from flowbridge.bridge import Bridge
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, Options, connected, place_of, shared_options
from flowbridge.connectors.inspection import Inspectable
from flowbridge.errors import FlowbridgeError, SettingsError
from flowbridge.settings import Channel

_COLUMNS = ("channel", "direction", "broker", "address", "group", "backlog", "dead_letters", "status")


@click.command("check")
@shared_options
async def command(options: Options) -> int:
    """Validate the settings, reach each broker, and show the channels.

    It creates nothing. For an outgoing channel, the backlog is what the address holds.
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
        cells = [([row[column] for column in _COLUMNS], "" if row["ok"] else "red") for row in rows]
        output.print_table([column.replace("_", " ") for column in _COLUMNS], cells)
        for error in dict.fromkeys(row["error"] for row in rows if row["error"]):
            output.note(f"error: {error}", "red")
    return 0 if all(row["ok"] for row in rows) else FAILED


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
            state = await connector.inspector().state(place)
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
    return row | {"status": "ok" if state.exists else "not created yet"}
