import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from flowbridge import Event, Settings, wire
from flowbridge.cli.timeline import Flow, findings
from tests.sandbox import ROOT


def event(id, second, cause=None, type="t", **attributes):
    time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
    return Event({"source": "/s"} | attributes, id=id, type=type, time=time, causationid=cause)


def report(id, second, what, **data):
    return event(id, second, type=f"io.serverlessworkflow.{what}.v1", flowinstanceid="i").replace(data=data)


def timeline(wanted, *events):
    flow = Flow(wanted, Settings())
    while True:
        for each in events:
            flow.offer(each, None)
        if not flow.wants_more():
            return flow.timeline()


def test_causes_and_effects_are_followed_but_not_siblings_and_clocks_may_differ():
    events = [
        event("effect", 0, "ours"),
        event("root", 9),
        event("sibling", 3, "root", flowinstanceid="other"),
        event("ours", 5, "root", flowinstanceid="i"),
    ]
    assert [step.event.id for step in timeline("i", *events * 2)] == ["root", "ours", "effect"]


def test_events_that_caused_each_other_are_all_shown():
    events = event("a", 0, "b"), event("b", 1, "a"), event("c", 2, "c", subject="a")
    assert {step.event.id for step in timeline("a", *events)} == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("reports", "found"),
    [
        ([report("2", 1, "workflow.correlation-started")], ["i has been waiting for an event since #2"]),
        ([report("2", 1, "task.started", task="/pay")], ["i has not been heard from since #2"]),
        ([report("2", 90, "workflow.completed")], ["i completed after 1.5 min"]),
        (
            [
                report("2", 1, "workflow.correlation-started"),
                report("3", 2, "workflow.faulted", error={"title": "Late"}),
            ],
            ["i gave up the wait that began at #2", "i faulted Late after 2.0 s"],
        ),
    ],
)
def test_the_findings_say_where_an_instance_stands(reports, found):
    assert [
        text for text, _ in findings(timeline("i", report("1", 0, "workflow.started"), *reports))
    ] == found


def test_no_mermaid_syntax_gets_through(cli_for):
    hostile = "x\nparticipant E as <b>%%{init}%%;end`\"'"
    events = event("a", 0, type=hostile, source=hostile), event("b", 1, "a")
    diagram = cli_for()("trace", "a", "--mermaid", "--file", "-", input="\n".join(map(wire.to_json, events)))
    text = r"([\w ./-]|#\d+;)+"
    shape = (
        f"sequenceDiagram\n(    participant P\\d as {text}\n){{2}}    P0->>P1: {text}\n    Note over P1: t\n"
    )
    assert re.fullmatch(shape, diagram)


@pytest.fixture
def after_example(cli_for, kafka):
    """Runs an example on topics of its own, and gives the command with the same settings."""

    def run(example, *arguments):
        cli = cli_for()
        tables = [f'{way}.{name}.address = "{kafka.address}-{name}"' for way, name in CHANNELS]
        (cli.folder / "site.toml").write_text(
            "\n".join([f'url = "{kafka.url}"', 'service = "orders"', *tables])
        )
        command = [sys.executable, ROOT / "examples" / example, "site.toml", *arguments]
        return cli, subprocess.check_output(command, cwd=cli.folder, text=True)

    return run


CHANNELS = [(way, name) for way in ("incoming", "outgoing") for name in ("flow-in", "flow-out")]
CHANNELS.append(("outgoing", "flow-lifecycle-out"))


def test_it_explains_the_choreography(after_example):
    cli, printed = after_example("three_styles.py")
    rows = cli.json("trace", printed.splitlines()[-1].split()[1])
    types = {row["step"]: row["event"]["type"].rpartition(".")[2] for row in rows if "step" in row}
    causes = {types[row["step"]]: types.get(row["cause"]) for row in rows if "step" in row}
    assert [causes[each] for each in ("order-placed", "captured", "dispatched", "notified")] == [
        None,
        "order-placed",
        "captured",
        "captured",
    ]


def test_it_explains_a_failed_saga_from_the_broker_and_from_files(after_example):
    cli, _ = after_example("travel_saga.py", "june")
    told = cli("trace", "trip:june-silent")
    assert re.findall(r"com\.acme\.trip\.reply\.(\S+)", told) == [
        "car.booked",
        "hotel.booked",
        "flight.cancelled",
        "hotel.cancelled",
        "car.cancelled",
    ]
    assert "gave up the wait" in told
    assert re.search(r"completed after .*its last event was #\d+ com\.acme\.trip\.outcome\.abandoned", told)
    recorded = "".join(
        cli("tail", name, "--json", "--no-follow") for name in dict.fromkeys(n for _, n in CHANNELS)
    )
    assert cli("trace", "trip:june-silent", "--file", "-", input=recorded) == told
