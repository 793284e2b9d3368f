"""`flowbridge dlq`"""

import json
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from flowbridge import wire
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, Options, find_channel, inspecting, place_of, shared_options
from flowbridge.cli.messages import Letter, reader_of, text_of
from flowbridge.connectors.inspection import DeadLetterBox
from flowbridge.inbound.channel import require_group
from flowbridge.patterns import masks
from flowbridge.settings import FLOW_IN, Incoming

F = TypeVar("F", bound=Callable[..., Any])

_MAX_ROWS = 200
_PREVIEW = 10_000


@dataclass(frozen=True)
class Choice:
    channel: str
    ids: tuple[str, ...]
    keys: tuple[str, ...]
    types: tuple[str, ...]
    reason: str | None

    def among(self, letters: list[Letter]) -> list[Letter]:
        ids, types = set(self.ids), masks([self.types])
        return [
            letter
            for letter in letters
            if (not ids or letter.id in ids)
            and (not self.keys or letter.keys.intersection(self.keys))
            and (not self.types or (letter.event and types[letter.event.type]))
            and (self.reason or "").lower() in letter.facts.get("reason", "").lower()
        ]


def _choice_options(function: F) -> F:
    for option in (
        click.option("--reason", metavar="TEXT", help="Only those whose reason has this text."),
        click.option("--type", "types", metavar="GLOB", multiple=True, help="Only these types."),
        click.option("--key", "keys", metavar="KEY", multiple=True, help="Only these keys or subjects."),
        click.option("--channel", default=FLOW_IN, show_default=True, help="The incoming channel."),
        click.argument("ids", metavar="[ID]...", nargs=-1),
    ):
        function = option(function)
    return function


@asynccontextmanager
async def _chosen(
    options: Options, choice: Choice
) -> AsyncIterator[tuple[DeadLetterBox, AsyncIterator[list[Letter]]]]:
    settings = options.settings()
    channel = find_channel(settings, choice.channel, incoming=True)
    assert isinstance(channel, Incoming)
    require_group(choice.channel, channel)
    place, read = place_of(channel), reader_of(channel)
    output.note(output.safe(f"the group {place.group!r} of {place.address!r}, in {place.dead_letter!r}"))

    async def batches() -> AsyncIterator[list[Letter]]:
        async for messages in box.read():
            progress.advance(task, len(messages))
            letters = [Letter.of(message, read, settings.instance_attribute) for message in messages]
            yield choice.among([letter for letter in letters if letter.belongs_to(place)])

    async with inspecting(choice.channel, channel) as inspector, inspector.dead_letters(place) as box:
        with output.progress() as progress:
            task = progress.add_task("reading dead letters", total=None)
            yield box, batches()


@click.group("dlq")
def command() -> None:
    """See why events failed, and send them back."""


@command.command("list")
@_choice_options
@shared_options
async def list_letters(options: Options, **choice: Any) -> None:
    """List the dead letters of a channel's group."""
    listing = _Listing(options)
    async with _chosen(options, Choice(**choice)) as (_, batches):
        async for letters in batches:
            listing.add(letters)
    listing.end(output.plural(listing.count, "dead letter"))


@command.command("show")
@_choice_options
@shared_options
async def show(options: Options, **choice: Any) -> int:
    """Show dead letters whole: why they failed, their attributes and their data."""
    async with _chosen(options, Choice(**choice)) as (_, batches):
        found = [letter async for letters in batches for letter in letters]
    for letter in found:
        if options.as_json:
            output.write_json(_summary(letter) | _content(letter))
        else:
            _print_whole(letter)
    return _missing(choice["ids"], {letter.id for letter in found})


@command.command("replay")
@_choice_options
@click.option("--all", "everything", is_flag=True, help="Replay every one.")
@click.option("--dry-run", is_flag=True, help="Only list what would be replayed.")
@shared_options
async def replay(options: Options, everything: bool, dry_run: bool, **choice: Any) -> int:
    """Give dead letters back to the group that failed, and to no other.

    If it is interrupted, run it again: nothing is lost, and at most one batch is replayed twice.
    """
    if not (everything or dry_run or choice["ids"] or choice["keys"] or choice["types"] or choice["reason"]):
        raise click.UsageError("Choose by ID, --key, --type or --reason, or give --all.")
    listing, seen = _Listing(options), set[str]()
    try:
        async with _chosen(options, Choice(**choice)) as (box, batches):
            async for letters in batches:
                if letters and not dry_run:
                    await box.replay(
                        [each.message for each in letters], [each.original() for each in letters]
                    )
                listing.add(letters)
                seen.update(letter.id for letter in letters if choice["ids"])
    finally:
        listing.end(
            f"{'would replay' if dry_run else 'replayed'} {output.plural(listing.count, 'dead letter')}"
        )
    return _missing(choice["ids"], seen)


def _missing(wanted: tuple[str, ...], found: set[str]) -> int:
    for each in (missing := [each for each in wanted if each not in found]):
        output.note(f"error: no dead letter has the id {each!r}. For a key or a subject, use --key", "red")
    return FAILED if missing else 0


class _Listing:
    def __init__(self, options: Options) -> None:
        self.count = 0
        self._as_json = options.as_json
        self._rows: list[dict[str, Any]] = []

    def add(self, letters: list[Letter]) -> None:
        self.count += len(letters)
        if self._as_json:
            for letter in letters:
                output.write_json(_summary(letter))
        else:
            self._rows += map(_summary, letters[: _MAX_ROWS - len(self._rows)])

    def end(self, summary: str) -> None:
        columns = ("id", "type", "key", "failed_at", "attempts", "error", "reason")
        if self._rows:
            output.print_table(
                [each.replace("_", " ") for each in columns],
                [([row[column] for column in columns], "") for row in self._rows],
            )
        if not self._as_json:
            output.say(summary + f"; --json lists those past {_MAX_ROWS}" * (self.count > _MAX_ROWS))


def _summary(letter: Letter) -> dict[str, Any]:
    event, facts = letter.event, letter.facts
    return {
        "id": letter.id,
        "type": event and event.type,
        "source": event and event.source,
        "key": letter.key,
        "failed_at": facts.get("time"),
        "attempts": facts.get("attempts"),
        "error": facts.get("exception-class-name", "").rpartition(".")[2] or None,
        "reason": facts.get("reason"),
    }


def _content(letter: Letter) -> dict[str, Any]:
    if letter.event:
        return {"dead_letter": letter.facts, "event": json.loads(wire.to_json(letter.event))}
    original = letter.original()
    headers = {name: text_of(value) for name, value in original.headers}
    return {
        "dead_letter": letter.facts,
        "headers": headers,
        "body_base64": b64encode(original.body or b"").decode(),
    }


def _print_whole(letter: Letter) -> None:
    original = letter.original()
    if letter.event:
        fields = {**letter.event.get_attributes(), "data": output.preview(letter.event, _PREVIEW)}
    else:
        fields = {name: text_of(value) for name, value in original.headers}
        fields["body"] = text_of((original.body or b"")[:_PREVIEW])
    rows = [(pair, "yellow") for pair in letter.facts.items()] + [(pair, "") for pair in fields.items()]
    output.print_table(("dead letter", output.safe(letter.id)), rows)
    output.say("")
