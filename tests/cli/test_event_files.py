import json

import pytest

from flowbridge import Event, InvalidEvent, wire
from flowbridge.cli.event_files import read_events
from flowbridge.cli.output import as_json_line

EVENTS = [Event(type="é", source="/s", data={"n": n, "text": "a\u2028]"}) for n in range(2)]
LINES = "".join(f"{wire.to_json(event)}\n" for event in EVENTS)
OBJECTS = [json.loads(wire.to_json(event)) for event in EVENTS]


def read(tmp_path, content):
    (path := tmp_path / "events").write_bytes(content if isinstance(content, bytes) else content.encode())
    with path.open("rb") as file:
        return list(read_events(file))


@pytest.mark.parametrize(
    "content",
    [
        LINES.strip(),
        "\n" + LINES.replace("\n", " \r\n\r\n"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        "".join(f"\ufeff{line}\n" for line in LINES.split("\n")),
        json.dumps(OBJECTS, indent=2),
        "".join(json.dumps(each, indent=2) for each in OBJECTS),
    ],
    ids=range(7),
)
def test_a_file_as_people_save_it_gives_the_same_events(tmp_path, content):
    found = [(event.id, event.type, event.data) for _, event in read(tmp_path, content)]
    assert found == [(event.id, event.type, event.data) for event in EVENTS]


def test_an_event_written_by_hand_gets_an_id_and_keeps_its_numbers(tmp_path):
    [(line, event)] = read(
        tmp_path, '\n{"type": "t", "source": "/s", "time": "2026-01-01T00:00:00Z", "data": 1.10}'
    )
    assert (line, len(event.id), event.time.year, event.body) == (2, 36, 2026, b"1.10")


@pytest.mark.parametrize(
    ("content", "line", "complaint"),
    [
        (LINES + '{"type": "t",\n' + LINES, 3, "not JSON"),
        (LINES + "7", 3, "a JSON object"),
        (json.dumps(OBJECTS)[:-1], 1, "cut short"),
        ('{"data": ' + "[" * 100_000, 1, "nests deeper"),
        ("{“type”: 1}", 1, "column 2"),
    ],
    ids=range(5),
)
def test_what_is_wrong_is_named_with_its_line(tmp_path, content, line, complaint):
    found_line, error = read(tmp_path, content)[-1]
    assert (found_line, complaint in str(error)) == (line, True)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(InvalidEvent, match="line 1: this is not UTF-8"):
        read(tmp_path, LINES.encode("cp1252", "ignore"))


def test_a_json_line_is_one_printable_line_with_the_same_value():
    event = Event(
        type="\x9b\u202e",
        source="/s",
        data=b'{\r\n\t"a": "\x7f\\n"}',
        datacontenttype="application/json",
    )
    line = as_json_line(event)
    assert (line.isprintable(), json.loads(line)) == (True, json.loads(wire.to_json(event)))
