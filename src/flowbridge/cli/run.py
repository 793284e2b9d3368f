"""`flowbridge run`"""

import json
import logging
from contextlib import AsyncExitStack

import click

from flowbridge.cli import output
from flowbridge.cli.common import Options, shared_options
from flowbridge.cli.loading import load_bridge
from flowbridge.errors import SettingsError, needs_extra

_CLIENTS = ("aiokafka", "aiormq", "nats")
_QUIET_SECONDS = 60

log = logging.getLogger("flowbridge")


@click.command("run")
@click.argument("target", metavar="[MODULE:BRIDGE]", required=False)
@click.option("--port", type=click.IntRange(1, 65535), help="Serve /livez, /readyz and /metrics here.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve them on.")
@shared_options
async def command(options: Options, target: str | None, port: int | None, host: str) -> None:
    """Run a bridge until SIGTERM or Ctrl-C, then stop it gracefully.

    With no module it runs the forwards of the settings.
    """
    bridge = load_bridge(target, options)
    if target is None and not any(each.forward for each in bridge.settings.incoming_channels().values()):
        raise SettingsError("there is nothing to run: name a module:bridge, or set a channel's `forward`")
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLines() if options.as_json else _Text("%(asctime)s %(levelname)s %(name)s: %(message)s")
    )
    handler.addFilter(_ClientsSayItOnce())
    logging.basicConfig(handlers=[handler])  # unless the module has set up logging itself
    log.setLevel(log.level or logging.INFO)
    async with AsyncExitStack() as stack:
        if port is not None:
            with needs_extra("telemetry"):
                from flowbridge.cli.endpoints import serving
            await stack.enter_async_context(serving(bridge, host, port))
        await bridge.run()


class _ClientsSayItOnce(logging.Filter):
    """In an outage, a broker's client reports each of its attempts, a hundred times a second."""

    def __init__(self) -> None:
        self._said: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.partition(".")[0] in _CLIENTS:
            if record.created < self._said.get(line := (record.pathname, record.lineno), 0) + _QUIET_SECONDS:
                return False
            self._said[line] = record.created
        return True


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return output.safe_lines(super().format(record))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": record.created, "level": record.levelname, "logger": record.name}
        return json.dumps(entry | {"message": super().format(record)})
