"""The exceptions that flowbridge raises, and the one that handlers raise to it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, NamedTuple


class FlowbridgeError(Exception):
    """The base of every error that flowbridge raises."""


class SettingsError(FlowbridgeError, ValueError):
    """A setting is wrong or missing, or a channel or scheme is unknown."""


class MissingExtra(SettingsError, ImportError):
    """An optional library is not installed."""


class InvalidEvent(FlowbridgeError, ValueError):
    """Something is not a valid CloudEvent. Trying again cannot help, so it is never retried."""


class NotAnEvent(InvalidEvent):
    """A message does not claim to be a CloudEvent at all."""


class NotRunning(FlowbridgeError, RuntimeError):
    """The bridge was used before it started or after it stopped."""


class BrokerError(FlowbridgeError):
    """The broker cannot be reached, or refused a login or a piece of topology."""


class MessageRefused(BrokerError):
    """The broker turned one message down. Sending it again unchanged would not help."""


class BrokerFull(MessageRefused):
    """The broker has no room for the message now. Whatever waits out an outage waits for this too."""


class Failure(NamedTuple):
    """One event that was not confirmed, with its place among the events given."""

    position: int
    event: Any
    error: Exception


class PublishError(FlowbridgeError):
    """Some events were not confirmed. Every event that `failures` does not list was."""

    def __init__(self, message: str, failures: Sequence[Failure] = ()) -> None:
        super().__init__(message)
        self.failures = failures


class DoNotRetry(Exception):
    """Raise this in a handler to dead-letter the event at once."""


class RetryLater(Exception):
    """Raise this in a handler while something that it needs is away. The attempt does not count."""


def is_outage(error: BaseException) -> bool:
    """Whether publishing failed only because the broker, or the bridge, is not there or has no room now."""
    if isinstance(error, PublishError):
        return all(is_outage(failure.error) for failure in error.failures)
    return isinstance(error, BrokerError | NotRunning) and not is_final_refusal(error)


def is_final_refusal(error: BaseException) -> bool:
    return isinstance(error, MessageRefused) and not isinstance(error, BrokerFull)


def is_connection_error(error: BaseException) -> bool:
    """Every database driver has its own `OperationalError`, by the name that the DB-API gives it."""
    return isinstance(error, ConnectionError) or any(
        each.__name__ == "OperationalError" for each in type(error).mro()
    )


def describe(error: BaseException) -> str:
    """An error in one phrase. Many library errors have no text, so their class must speak."""
    name, text = type(error).__name__, str(error)
    if isinstance(error, FlowbridgeError | RetryLater) or name in text:
        return text
    return f"{name}: {text}" if text else name


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(choices) or 'none'}."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surrounds the imports of what only an extra installs."""
    try:
        yield
    except ImportError as error:
        text = f"this needs flowbridge's extra {extra!r}: install it as flowbridge[{extra}]"
        raise MissingExtra(f"{text} ({error.name or 'its library'} cannot be imported)") from error


def unknown_channel(direction: str, name: str, known: Iterable[str]) -> SettingsError:
    advice = f"To add it, put [{direction}.{name}] in the settings."
    return SettingsError(f"no {direction} channel {name!r} is enabled. {suggest(name, known)} {advice}")


def too_large(what: str, size: int, limit: int) -> InvalidEvent:
    return InvalidEvent(f"the {what} takes {size} bytes; the limit is {limit} (max_event_bytes)")
