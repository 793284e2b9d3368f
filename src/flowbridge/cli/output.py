"""What the commands print. Text from events is never taken for escapes or markup."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from flowbridge import wire
from flowbridge.errors import InvalidEvent
from flowbridge.event import Event

# Controls, line and paragraph separators, the marks that turn text around, and lone surrogates.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 10_000

out = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
err = Console(highlight=False, markup=False, emoji=False, stderr=True, soft_wrap=True)


def safe(text: object) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.split("\n")))


def note(text: str, style: str = "dim") -> None:
    err.print(Text(safe_lines(text), style))


def say(text: str, style: str = "") -> None:
    out.print(Text(safe(text), style), soft_wrap=True)


def write_json(value: object) -> None:
    print(json.dumps(value, default=str), flush=True)


def as_json_line(event: Event) -> str:
    document = wire.to_json(event)
    if document.isascii() and document.isprintable():
        return document
    # In valid JSON the first three are only ever white space, and the rest only ever inside strings.
    return _UNSAFE.sub(lambda found: " " if found[0] in "\n\r\t" else f"\\u{ord(found[0]):04x}", document)


def preview(event: Event, length: int) -> str:
    body = event.body or b""
    try:
        is_binary = isinstance(event.data, bytes)
    except InvalidEvent:
        is_binary = False
    if is_binary:
        return f"({len(body):,} bytes of {event.content_type or 'unlabelled data'})"
    text = body[: length * 4].decode(errors="replace")
    return text if len(text) <= length else text[: length - 1] + "…"


def clock(moment: datetime | None) -> str:
    try:
        return "-" if moment is None else moment.astimezone(UTC).isoformat(" ", "milliseconds")[:-6] + "Z"
    except OverflowError:
        return str(moment)


def print_table(headings: Sequence[str], rows: Iterable[tuple[Sequence[Any], str]]) -> None:
    """Each row comes with its style."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for cells, style in rows:
        table.add_row(*(Text(safe("" if cell is None else cell)) for cell in cells), style=style)
    with out.capture() as captured:
        out.print(table)
    print(re.sub(" +$", "", captured.get(), flags=re.MULTILINE), end="", flush=True)


def progress() -> Progress:
    columns = SpinnerColumn(), "{task.description}", MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
