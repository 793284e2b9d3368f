"""Finds a user's bridge by `module:name`."""

import os
import sys
from importlib import import_module
from inspect import isfunction
from operator import attrgetter
from pathlib import Path

from flowbridge.bridge import Bridge
from flowbridge.cli.common import Options
from flowbridge.errors import SettingsError
from flowbridge.settings.sources import FILE_VARIABLE, merge


def load_bridge(target: str | None, options: Options) -> Bridge:
    """The name is a bridge, or a function that makes one. With no target, the settings alone make it."""
    if target is None:
        return Bridge(options.settings())
    if options.config:
        os.environ[FILE_VARIABLE] = options.config
    module, _, name = target.partition(":")
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(part.isidentifier() for part in module.split(".")):
        raise SettingsError(f"{target!r} is not module:name, with a module in or under this folder")
    sys.path.insert(0, str(Path.cwd()))
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module's own import, which its traceback explains
        raise SettingsError(f"there is no module {module!r} in {Path.cwd()} or on Python's path") from None
    try:
        found = attrgetter(name or "bridge")(imported)
    except AttributeError:
        raise SettingsError(f"the module {module!r} has no {name or 'bridge'!r}") from None
    bridge = found() if isfunction(found) else found
    if not isinstance(bridge, Bridge):
        raise SettingsError(
            f"{target!r} is a {type(bridge).__name__}, not a Bridge or a function that makes one"
        )
    wanted = options.settings().model_dump(exclude_unset=True) if options.config else {}
    actual = bridge.settings.model_dump()
    for key, value in merge(actual, wanted).items():
        if value != actual[key]:
            raise SettingsError(
                f"{target!r} sets {key!r} itself, so --config would not apply: use `Bridge()`"
            )
    return bridge
