"""Finds the `T` of a function whose first parameter is annotated `Event[T]`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError
from typing_extensions import Format, get_annotations

from flowbridge.event import Event
from flowbridge.event.typed import validator_for

# From Python 3.14, a name that only the type checker imports needs no quotes.
_LENIENT: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}


def data_type_of(function: Callable[..., Any], position: int = 0) -> Any:
    """None if the function takes any data."""
    plain = getattr(function, "__func__", function)
    if inspect.isfunction(plain) and not hasattr(plain, "__wrapped__"):  # `signature` is slow
        hints = get_annotations(plain, format=Format.FORWARDREF).values()
        if all(hint is None or isinstance(hint, type) for hint in hints):
            return None
    try:
        annotation = list(inspect.signature(function, **_LENIENT).parameters.values())[position].annotation
    except (ValueError, IndexError):
        return None
    owner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names = getattr(owner, "__globals__", None) or getattr(type(owner).__call__, "__globals__", {})
    try:
        return data_type_in(get_type_hints(SimpleNamespace(__annotations__={"": annotation}), names)[""])
    except NameError as error:
        if "Event[" not in str(annotation):
            return None
        raise TypeError(f"cannot read the annotation of {function!r}: {error} in its module") from None


def data_type_in(annotation: Any) -> Any:
    kind = get_args(annotation)[0] if get_origin(annotation) is Event else Any
    if kind is Any:
        return None
    try:
        validator_for(kind)
    except PydanticUserError:
        raise TypeError(f"{kind!r} cannot be an event's data: use a type that pydantic validates") from None
    return kind
