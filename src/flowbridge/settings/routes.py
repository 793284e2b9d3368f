"""A `[[routes]]` entry."""

from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from flowbridge.event.attributes import canonical, check_name


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return canonical("", value) if isinstance(value, int) else value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[
    tuple[Annotated[Name, BeforeValidator(_as_text)], ...], BeforeValidator(_as_list), Field(min_length=1)
]
"""One name or pattern, or a list of them."""


class Route(BaseModel):
    """Every key but `channel` is an attribute, with the values or globs that it must match."""

    model_config = ConfigDict(frozen=True, extra="allow", hide_input_in_errors=True, defer_build=True)
    __pydantic_extra__: dict[str, Names] = Field(init=False)

    channel: Names

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_would_never_match(cls, values: Any) -> Any:
        for key in map(str, values) if isinstance(values, dict) else ():
            for meant in ("channel", "type", "source", "subject"):
                if key != meant and _is_slip_for(key.lower(), meant):
                    raise ValueError(f"{key!r} would be an extension. Did you mean {meant!r}?")
            if check_name(key) == "time":
                raise ValueError("a route in the settings cannot match on 'time': add it in code")
        return values

    @property
    def conditions(self) -> dict[str, tuple[str, ...]]:
        return self.__pydantic_extra__


def _is_slip_for(word: str, meant: str) -> bool:
    is_near = abs(len(word) - len(meant)) <= 1 and get_close_matches(word, [meant], cutoff=0.8)
    return bool(is_near) or sorted(word) == sorted(meant)
