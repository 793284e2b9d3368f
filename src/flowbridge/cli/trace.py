"""`flowbridge trace`"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from typing import IO

import click

from flowbridge import wire
from flowbridge.cli import output
from flowbridge.cli.common import FAILED, Options, inspecting, place_of, shared_options
from flowbridge.cli.event_files import name_of, read_events
from flowbridge.cli.messages import Letter, reader_of
from flowbridge.cli.timeline import Flow, Step, duration, failure_in_words, findings
from flowbridge.connectors.inspection import Inspector, Place
from flowbridge.event import Event
from flowbridge.settings import Channel, Settings

_MAX_PASSES = 5
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9 ./_-]")


@click.command("trace")
@click.argument("wanted", metavar="ID")
@click.option(
    "-f", "--file", "files", type=click.File("rb"), multiple=True, help="Read what `tail --json` wrote."
)
@click.option("--mermaid", is_flag=True, help="Print a sequence diagram.")
@shared_options
async def command(options: Options, wanted: str, files: tuple[IO[bytes], ...], mermaid: bool) -> int:
    """Tell what happened to a workflow instance, correlation id, subject or event.

    It reads the history and the dead letters of every channel in the settings, or else the files.
    """
    settings = options.settings()
    flow = Flow(wanted, settings)
    if files:
        _read_files(flow, files)
    else:
        await _read_brokers(flow, settings)
    steps = flow.timeline()
    if not steps:
        output.note(f"error: no event has {wanted!r} as its instance, correlation id, subject or id", "red")
        return FAILED
    if mermaid:
        print("\n".join(_diagram(steps)))
    elif options.as_json:
        _write_json(steps)
    else:
        _print(steps)
    return 0


def _read_files(flow: Flow, files: tuple[IO[bytes], ...]) -> None:
    events = []
    for file in files:
        for line, event in read_events(file):
            if isinstance(event, Event):
                events.append(event)
            else:
                output.note(f"{name_of(file)}, line {line}: {output.safe(event)}", "yellow")
    for _ in range(_MAX_PASSES):
        for event in events:
            flow.offer(event, None)
        if not flow.wants_more():
            return


async def _read_brokers(flow: Flow, settings: Settings) -> None:
    named: list[tuple[str, Channel]] = [
        *settings.incoming_channels().items(),
        *settings.outgoing_channels().items(),
    ]
    # One reading serves the channels that share an address.
    addresses: dict[tuple[str, str], tuple[str, Channel, set[Place]]] = {}
    for name, channel in named:
        groups = addresses.setdefault((channel.url, channel.address), (name, channel, set()))[2]
        groups |= {place for place in [place_of(channel)] if place.group}
    async with AsyncExitStack() as stack:
        sources = [
            (await stack.enter_async_context(inspecting(name, channel)), name, channel, groups)
            for name, channel, groups in addresses.values()
        ]
        for url in dict.fromkeys(
            channel.url.redacted for inspector, _, channel, _ in sources if not inspector.keeps_history
        ):
            output.note(
                f"{url} keeps no history, only dead letters: record with `tail CHANNEL --json`, for --file"
            )
        progress = stack.enter_context(output.progress())
        task = progress.add_task("reading the history", total=None)
        for _ in range(_MAX_PASSES):
            for source in sources:
                await _read_address(flow, *source, lambda count: progress.advance(task, count))
            if not flow.wants_more():
                return
        output.note("the chain of causes goes on: trace its first event to see more")


async def _read_address(
    flow: Flow,
    inspector: Inspector,
    name: str,
    channel: Channel,
    groups: set[Place],
    advance: Callable[[int], None],
) -> None:
    read = reader_of(channel)
    if inspector.keeps_history:
        history = inspector.watch(
            Place(channel.address), from_start=True, follow=False, shared=False, tell=output.note
        )
        async for messages in history:
            advance(len(messages))
            for event in map(read, messages):
                if isinstance(event, Event):
                    flow.offer(event, name)
    for place in groups.union(await inspector.groups(channel.address)):
        async with inspector.dead_letters(place) as box:
            async for messages in box.read():
                for letter in (Letter.of(message, read, flow.instance_attribute) for message in messages):
                    if letter.event and letter.belongs_to(place):
                        flow.offer(letter.event, name, letter.facts)


def _print(steps: list[Step]) -> None:
    rows = []
    for step in steps:
        after = (
            step.cause
            and f"#{step.cause.number} +{duration(step.seconds_after(step.cause))}".removesuffix(" +")
        )
        style = (
            "red" if step.failures or "faulted" in str(step.lifecycle) else "dim" if step.lifecycle else ""
        )
        label = step.label + " (dead-lettered)" * bool(step.failures)
        rows.append(
            ((step.number, duration(step.seconds_after(steps[0])), label, step.event.source, after), style)
        )
    output.print_table(("#", "at", "event", "source", "after"), rows)
    output.say(f"#1 was at {output.clock(steps[0].event.time)}", "dim")
    for text, is_trouble in findings(steps):
        output.say(text, "yellow" if is_trouble else "green")


def _write_json(steps: list[Step]) -> None:
    for step in steps:
        output.write_json(
            {
                "step": step.number,
                "cause": step.cause and step.cause.number,
                "seconds_after_cause": step.seconds_after(step.cause),
                "channel": step.channel,
                "dead_letters": step.failures,
                "event": json.loads(wire.to_json(step.event)),
            }
        )
    for text, is_trouble in findings(steps):
        output.write_json({"finding": text, "trouble": is_trouble})


def _diagram(steps: list[Step]) -> Iterator[str]:
    """An event is an arrow to each source that reacted to it, and a note if none did."""
    names = {
        source: f"P{number}"
        for number, source in enumerate(dict.fromkeys(step.event.source for step in steps))
    }
    receivers: dict[Step | None, dict[str, None]] = {}
    for step in steps:
        receivers.setdefault(step.cause, {})[names[step.event.source]] = None
    yield "sequenceDiagram"
    for source, name in names.items():
        yield f"    participant {name} as {_plain(source)}"
    for step in steps:
        sender = names[step.event.source]
        for receiver in receivers.get(step, ()):
            yield f"    {sender}->>{receiver}: {_plain(step.label)}"
        if step not in receivers:
            yield f"    Note over {sender}: {_plain(step.label)}"
        for failure in step.failures:
            yield f"    Note over {sender}: {_plain(failure_in_words(failure))}"


def _plain(text: object) -> str:
    """Mermaid shows `#59;` as the character with that code, and reads no syntax in it."""
    return _NOT_PLAIN.sub(lambda found: f"#{ord(found[0])};", output.safe(text).strip() or "-")
