"""The `flowbridge` command."""

from importlib import import_module

import click

_COMMANDS = ("check", "send", "tail", "trace", "dlq", "run", "asyncapi")


class _Commands(click.Group):
    """Loads a command's module only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"flowbridge.cli.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="flowbridge")
def main() -> None:
    """Checks, feeds, watches and repairs the channels of a flowbridge service.

    The exit code is 0 for success, 1 if a broker failed or nothing was found, 2 for wrong settings, arguments
    or input, and 130 or 141 after Ctrl-C or a closed pipe.
    """
