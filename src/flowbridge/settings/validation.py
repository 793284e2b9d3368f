"""Strict models, and errors that name the key without showing its value."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from flowbridge.errors import SettingsError, suggest


class Table(BaseModel):
    """A table of settings. An unknown key is an error that suggests the nearest one."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return values


def explain(error: ValidationError, where: str) -> SettingsError:
    problems = []
    for problem in error.errors(include_input=False):
        key = ".".join(map(str, problem["loc"]))
        text = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{key}: {text}" if key else text)
    return SettingsError(f"{where}: {'; '.join(problems)}")
