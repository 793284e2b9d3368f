"""Where settings come from: a TOML file, the environment and arguments."""

import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pydantic_settings
from pydantic import BaseModel
from pydantic_settings import BaseSettings, EnvSettingsSource

from flowbridge.errors import SettingsError

ENV_PREFIX = "FLOWBRIDGE_"
FILE_VARIABLE = f"{ENV_PREFIX}CONFIG"
# Ours for tests, and those that Kubernetes sets for a Service named flowbridge.
_NOT_SETTINGS = ("test_", "port", "service_host", "service_port")

log = logging.getLogger("flowbridge")


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"the settings file {path} is not UTF-8: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"the settings file {path} is not valid TOML: {error}") from None


def read_environment(model: type[BaseSettings], channels: Iterable[str]) -> dict[str, Any]:
    _refuse_misspelt_variables([*model.model_fields, "config"])
    try:
        values = EnvSettingsSource(model)()
    except pydantic_settings.SettingsError as error:
        raise SettingsError(f"{error}: a {ENV_PREFIX} variable for a table or list must be JSON") from None
    # Shells allow no hyphen or dot in a name, so FLOW_IN stands for flow-in.
    spellings = {name.lower().replace("-", "_").replace(".", "_"): name for name in channels}
    for direction in ("incoming", "outgoing"):
        if isinstance(values.get(direction), dict):
            values[direction] = {
                spellings.get(name, name): table for name, table in values[direction].items()
            }
    return values


def _refuse_misspelt_variables(keys: Iterable[str]) -> None:
    # Ignoring FLOWBRIDGE_ULR would leave a production service on the memory broker.
    for variable in os.environ:
        key = variable[len(ENV_PREFIX) :].lower().partition("__")[0]
        if not variable.upper().startswith(ENV_PREFIX) or key in keys or key.startswith(_NOT_SETTINGS):
            continue
        if nearest := get_close_matches(key, keys, n=1, cutoff=0.65):
            raise SettingsError(
                f"{variable} is not a setting. Did you mean {ENV_PREFIX}{nearest[0].upper()}?"
            )
        log.warning("%s is not a setting, and is ignored", variable)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key, at every depth."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, BaseModel):
                value = value.model_dump(exclude_unset=True)
            if isinstance(value, Mapping):
                below = merged.get(key)
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged
