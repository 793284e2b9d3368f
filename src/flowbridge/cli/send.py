"""`flowbridge send`"""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import IO, Any

import click

from flowbridge.bridge import Bridge
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, WRONG_INPUT, Options, find_channel, refuse_memory, shared_options
from flowbridge.cli.event_files import Entry, name_of, read_events
from flowbridge.errors import InvalidEvent, PublishError, describe, is_outage
from flowbridge.event import Event, payload
from flowbridge.settings import FLOW_IN, FLOW_LIFECYCLE_OUT, FLOW_OUT, Channel, Incoming, Outgoing, Settings

Problems = list[tuple[int, str]]

_CHUNK = 10_000
_MAX_LISTED = 20


@click.command("send")
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--channel", help="Bypass the router. An incoming channel, such as flow-in, works too.")
@click.option("--type", help="The type of one event to send, in place of a file.")
@click.option("--source", help="Its source.")
@click.option("--data", help="Its data: JSON, or else text.")
@click.option(
    "-a", "--attribute", "pairs", metavar="NAME=VALUE", multiple=True, help="Another of its attributes."
)
@shared_options
async def command(
    options: Options, file: IO[bytes] | None, channel: str | None, pairs: tuple[str, ...], **one: str | None
) -> int:
    """Send one event, or those of a JSON or JSON Lines FILE or standard input.

    It reads and checks all of the input first, and sends nothing if any of it is wrong.
    """
    bridge = Bridge(_for_sending(options.settings(), channel))
    name, entries = _input(file, pairs, one)
    with output.progress() as progress:
        gc.disable()  # it would go through the growing list again and again
        events, skipped, problems = _check(bridge, progress.track(entries, description="checking"), channel)
        gc.freeze()
        gc.enable()
        if problems or not (events or skipped):
            summary = "nothing was sent" if problems else "there is no event to send"
            _report(options, name, 0, problems, summary)
            return WRONG_INPUT
        task = progress.add_task("sending", total=len(events))
        async with bridge:
            problems = await _send(bridge, events, channel, lambda count: progress.advance(task, count))
    sent = len(events) - len(problems)
    summary = f"sent {output.plural(sent, 'event')}"
    if problems:
        summary += f", and {len(problems):,} not"
    if skipped:
        summary += f"; skipped {skipped:,}, as lifecycle is off"
    _report(options, name, sent, problems, summary)
    return FAILED if problems else 0


def _input(
    file: IO[bytes] | None, pairs: tuple[str, ...], one: dict[str, str | None]
) -> tuple[str, Iterable[Entry]]:
    if pairs or any(value is not None for value in one.values()):
        if file is not None:
            raise click.UsageError("Give a file of events, or one event's options, not both.")
        return "", [(1, _one_event(pairs, **one))]
    if file is None and sys.stdin.isatty():
        raise click.UsageError("Give a file of events, or --type and --source.")
    file = file or sys.stdin.buffer
    return name_of(file), read_events(file)


def _for_sending(settings: Settings, channel: str | None) -> Settings:
    """The settings of a bridge that consumes nothing, and opens only what it needs."""
    changes: dict[str, Any] = {"incoming": {FLOW_IN: Incoming(enabled=False)}}
    if channel is not None:
        target = find_channel(settings, channel)
        if not isinstance(target, Outgoing):
            target = Outgoing(**target.model_dump(include=set(Channel.model_fields)))
        off = dict.fromkeys((FLOW_OUT, FLOW_LIFECYCLE_OUT), Outgoing(enabled=False))
        changes |= {"routes": (), "outgoing": off | {channel: target}}
    return settings.model_copy(update=changes)


def _one_event(pairs: Iterable[str], type: str | None, source: str | None, data: str | None) -> Event:
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("An --attribute is NAME=VALUE.")
    attributes = {"type": type, "source": source, **dict(pair.split("=", 1) for pair in pairs)}
    body = None if data is None else data.encode(errors="surrogateescape")
    if body is not None and "datacontenttype" not in attributes:
        attributes["datacontenttype"] = payload.JSON
        try:
            payload.load(body, payload.JSON)
        except InvalidEvent:
            if body.lstrip().startswith((b"{", b"[", b"'")):  # it was meant as JSON
                raise
            attributes["datacontenttype"] = payload.TEXT
    event = Event(attributes, body)
    event.get_data()
    return event


def _check(
    bridge: Bridge, entries: Iterable[Entry], channel: str | None
) -> tuple[list[tuple[int, Event]], int, Problems]:
    """The events to send with their lines, how many the router drops, and what is wrong."""
    events, skipped, problems, used = [], 0, [], set[str]()
    for line, event in entries:
        try:
            if isinstance(event, InvalidEvent):
                raise event
            if names := bridge.prepare(event, channel=channel)[1]:
                events.append((line, event))
            used.update(names)
            skipped += not names
        except InvalidEvent as error:
            problems.append((line, str(error)))
    for name in used:
        refuse_memory(name, bridge.settings.outgoing_channels()[name])
    return events, skipped, problems


async def _send(
    bridge: Bridge, events: list[tuple[int, Event]], channel: str | None, advance: Callable[[int], None]
) -> Problems:
    problems = []
    for start in range(0, len(events), _CHUNK):
        lines, chunk = zip(*events[start : start + _CHUNK], strict=True)
        try:
            await bridge.publish_many(chunk, channel=channel, prepared=True)
        except PublishError as error:
            problems += [(lines[each.position], describe(each.error)) for each in error.failures]
            if any(is_outage(each.error) for each in error.failures):
                return problems + [(line, "it was not tried") for line, _ in events[start + _CHUNK :]]
        except asyncio.CancelledError:
            sent = start - len(problems)
            output.note(f"stopped: {sent:,} were sent, and lines {lines[0]} to {lines[-1]} may have been")
            raise
        advance(len(chunk))
    return problems


def _report(options: Options, name: str, sent: int, problems: Problems, summary: str) -> None:
    if options.as_json:
        for line, error in problems:
            output.write_json({"line": line, "error": error})
        return output.write_json({"sent": sent, "failed": len(problems)})
    runs = list(_runs(problems))
    for lines, error in runs[:_MAX_LISTED]:
        output.note(f"{name}, {lines}: {output.safe(error)}" if name else output.safe(error), "red")
    if len(runs) > _MAX_LISTED:
        output.note("and more: --json lists every line", "red")
    output.say(summary)


def _runs(problems: Problems) -> Iterator[tuple[str, str]]:
    """Lines that follow each other and have one error are named together."""
    for (_, error), run in groupby(enumerate(problems), lambda each: (each[1][0] - each[0], each[1][1])):
        lines = [line for _, (line, _) in run]
        yield f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}", error
