"""`flowbridge send`"""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import IO, Any

import click

from flowbridge.bridge import Bridge
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, WRONG_INPUT, Options, find_channel, refuse_memory, shared_options
from flowbridge.cli.event_files import EventFile
from flowbridge.errors import InvalidEvent, PublishError, describe, is_outage
from flowbridge.event import Event, payload
from flowbridge.settings import FLOW_IN, FLOW_LIFECYCLE_OUT, FLOW_OUT, Channel, Incoming, Outgoing, Settings

Numbered = Iterable[tuple[int, Event | InvalidEvent]]

_CHUNK = 5000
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
    settings = _for_sending(options.settings(), channel)
    bridge = Bridge(settings)
    events: Numbered
    if pairs or any(value is not None for value in one.values()):
        if file is not None:
            raise click.UsageError("Give a file of events, or one event's options, not both.")
        name, events = "", [(1, _one_event(pairs, **one))]
    elif file is None and sys.stdin.isatty():
        raise click.UsageError("Give a file of events, or --type and --source.")
    else:
        events = EventFile(file or sys.stdin.buffer)
        name = events.name
    with output.progress() as progress:
        task = progress.add_task("checking", total=None)
        total, dropped, problems = _check(bridge, progress.track(events, task_id=task), channel)
        if problems or not total:
            _report(
                options, name, 0, problems, "nothing was sent" if problems else "there is no event to send"
            )
            return WRONG_INPUT
        progress.reset(task, description="sending", total=total)
        sent, left = 0, iter(events)
        chunk: list[Any] = []
        async with bridge:
            try:
                while chunk := list(islice(left, _CHUNK)):
                    failures = await _send(bridge, chunk, channel)
                    sent += len(chunk) - len(failures)
                    problems += [(chunk[each.position][0], describe(each.error)) for each in failures]
                    progress.advance(task, len(chunk))
                    if any(is_outage(each.error) for each in failures):
                        problems += [(line, "not tried") for line, _ in left]
            except BaseException:
                if chunk:
                    output.note(
                        f"stopped: lines {chunk[0][0]} to {chunk[-1][0]} may have been sent, and no later one"
                    )
                raise
    summary = f"sent {output.plural(sent - dropped, 'event')}" + f", and {len(problems):,} not" * bool(
        problems
    )
    _report(
        options,
        name,
        sent - dropped,
        problems,
        summary + f"; skipped {dropped:,} as lifecycle is off" * bool(dropped),
    )
    return FAILED if problems else 0


def _for_sending(settings: Settings, channel: str | None) -> Settings:
    """The settings of a bridge that consumes nothing, and opens only what it needs."""
    changes: dict[str, Any] = {"incoming": {FLOW_IN: Incoming(enabled=False)}}
    if channel is not None:
        found = find_channel(settings, channel)
        target = (
            found
            if isinstance(found, Outgoing)
            else Outgoing(**found.model_dump(include=set(Channel.model_fields)))
        )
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


def _check(bridge: Bridge, events: Numbered, channel: str | None) -> tuple[int, int, list[tuple[int, str]]]:
    """How many events there are, how many of them the router drops, and what is wrong."""
    channels, total, dropped, problems = bridge.settings.outgoing_channels(), 0, 0, []
    used: set[str] = set()
    for line, event in events:
        total += 1
        try:
            if isinstance(event, InvalidEvent):
                raise event
            names = bridge.prepare(event, channel=channel)[1]
            used.update(names)
            dropped += not names
        except InvalidEvent as error:
            problems.append((line, str(error)))
    for name in used:
        refuse_memory(name, channels[name])
    return total, dropped, problems


async def _send(bridge: Bridge, chunk: list[tuple[int, Any]], channel: str | None) -> list[Any]:
    try:
        await bridge.publish_many([event for _, event in chunk], channel=channel)
    except PublishError as error:
        return list(error.failures)
    return []


def _report(options: Options, name: str, sent: int, problems: list[tuple[int, str]], summary: str) -> None:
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


def _runs(problems: list[tuple[int, str]]) -> Iterator[tuple[str, str]]:
    """Lines that follow each other and have one error are named together."""
    for (_, error), run in groupby(enumerate(problems), lambda each: (each[1][0] - each[0], each[1][1])):
        lines = [line for _, (line, _) in run]
        yield f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}", error
