"""`flowbridge tail`"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from itertools import islice

import click

from flowbridge import wire
from flowbridge.cli import output
from flowbridge.cli.common import Options, find_channel, inspecting, place_of, shared_options
from flowbridge.cli.messages import reader_of
from flowbridge.errors import InvalidEvent, SettingsError
from flowbridge.event import Event
from flowbridge.event.attributes import canonical
from flowbridge.patterns import masks

_PREVIEW = 200


@click.command("tail")
@click.argument("name", metavar="CHANNEL")
@click.option("--incoming", is_flag=True, help="The incoming channel, if an outgoing one has the same name.")
@click.option("--from-start", is_flag=True, help="Begin with the oldest event that the broker has (Kafka).")
@click.option(
    "--no-follow", is_flag=True, help="End with the newest event that it has now. Implies --from-start."
)
@click.option("-n", "--count", type=click.IntRange(1), help="End after this many events.")
@click.option("--type", "types", metavar="GLOB", multiple=True, help="Only these types.")
@click.option("--where", metavar="NAME=GLOB", multiple=True, help="Only events with this attribute.")
@click.option("--shared", is_flag=True, help="AMQP: a program other than flowbridge reads every event.")
@shared_options
async def command(
    options: Options,
    name: str,
    incoming: bool,
    from_start: bool,
    no_follow: bool,
    count: int | None,
    types: tuple[str, ...],
    where: tuple[str, ...],
    shared: bool,
) -> None:
    """Show the events of a channel, without taking them from anyone.

    With --json each line is a structured CloudEvent, which `send` and `trace` read.
    """
    settings, wanted = options.settings(), Filter(types, where)
    channel = find_channel(settings, name, incoming=incoming)
    read, left = reader_of(channel), sys.maxsize if count is None else count
    async with inspecting(name, channel) as inspector:
        if not inspector.keeps_history and (from_start or no_follow):
            text = f"{channel.url.redacted} keeps no history"
            if no_follow:
                raise SettingsError(f"{text}: leave out --no-follow")
            output.note(f"{text}, so only new events are shown")
        batches = inspector.watch(
            place_of(channel),
            from_start=from_start or no_follow,
            follow=not no_follow,
            shared=shared,
            tell=output.note,
        )
        async with aclosing(batches):
            await anext(batches, None)
            if not no_follow:
                output.note(f"watching {channel.address!r} on {channel.url.redacted}")
            async for batch in batches:
                events = islice(filter(wanted, _events(map(read, batch))), left)
                lines = [
                    output.as_json_line(each) if options.as_json else _line(each, settings.instance_attribute)
                    for each in events
                ]
                if lines:
                    click.echo("\n".join(lines), color=True if options.as_json else None)
                if not (left := left - len(lines)):
                    return


class Filter:
    def __init__(self, types: Iterable[str], where: Iterable[str]) -> None:
        patterns = {"type": list(types)} if types else {}
        for condition in where:
            name, is_pair, pattern = condition.partition("=")
            if not is_pair:
                raise click.UsageError("A --where is NAME=GLOB.")
            patterns.setdefault(name.lower(), []).append(pattern)
        self._conditions = [(name, masks([each])) for name, each in patterns.items()]

    def __call__(self, event: Event) -> bool:
        attributes = event.get_attributes()
        return all(
            name in attributes and found[canonical(name, attributes[name])]
            for name, found in self._conditions
        )


def _events(read: Iterable[Event | InvalidEvent]) -> Iterator[Event]:
    for each in read:
        if isinstance(each, Event):
            yield each
        else:
            output.note(f"skipped a message: {output.safe(each)}", "yellow")


def _line(event: Event, instance_attribute: str) -> str:
    key = (wire.key_of(event, instance_attribute) or b"-").decode()
    parts = [
        click.style(output.clock(event.time), dim=True),
        click.style(output.safe(event.type), bold=True),
        click.style(output.safe(key), fg="cyan"),
        click.style(output.safe(event.id), dim=True),
        output.safe(output.preview(event, _PREVIEW)),
    ]
    return "  ".join(parts)
