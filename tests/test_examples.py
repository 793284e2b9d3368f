import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.sandbox import ROOT

APPROVALS = [f"{engine}_approval" for engine in ("order", "dbos", "temporal", "langgraph", "bpmn")]


@pytest.fixture
def launch(url_of):
    children = []

    def launch(example, broker, *arguments):
        environment = dict(os.environ)
        if broker != "memory":
            environment["FLOWBRIDGE_URL"] = url_of(broker)
            arguments = (f"channels/{broker}.toml", *arguments)
        if example == "temporal_approval" and not shutil.which("temporal"):
            url_of("temporal")  # which installs the program
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            environment["PATH"] += f"{os.pathsep}{cache / 'flowbridge/temporalio-cli-1/bin'}"
        command = [sys.executable, f"examples/{example}.py", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        children.append(subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes))
        return children[-1]

    yield launch
    for child in children:
        child.kill()
        child.communicate()


def lines_of(child):
    out, errors = child.communicate(timeout=150)
    assert child.returncode == 0, errors[-3000:]
    return out.splitlines()


@pytest.mark.parametrize(
    ("example", "broker"),
    [*product(APPROVALS, ["memory", "kafka", "amqp"]), *product(APPROVALS[:1], ["amqp1", "nats", "pulsar"])],
)
def test_the_order_approval_runs_on_each_engine_and_profile(launch, example, broker):
    *rows, last = (
        line.split() for line in lines_of(launch(example, broker)) if line.startswith(("flow", "order"))
    )

    def types(channel):
        return [row[1] for row in rows if row[0] == channel]

    assert types("flow-in") == ["com.acme.order.placed", "com.acme.order.approved"]
    assert types("flow-out") == ["com.acme.order.approval-requested", "com.acme.order.confirmed"]
    first, *_, final = types("flow-lifecycle-out")
    assert (first, final) == tuple(
        f"io.serverlessworkflow.workflow.{what}.v1" for what in ("started", "completed")
    )
    [instance] = {row[2] for row in rows[1:]}
    assert instance.endswith(last[1])


@pytest.mark.parametrize("broker", ["memory", "kafka"])
def test_the_three_styles_agree(launch, broker):
    *reactions, last = lines_of(launch("three_styles", broker))
    assert len(reactions) == 5
    assert last.endswith("the route and the workflow agree")


def test_the_saga_compensates_in_reverse_order(launch):
    lines = lines_of(launch("travel_saga", "memory"))
    assert [line.split()[-1] for line in lines if line.startswith("silent") and "cancel" in line] == [
        "flight",
        "hotel",
        "car",
    ]


def test_the_saga_killed_half_way_compensates_each_booking_exactly_once(launch, tmp_path):
    folder = tmp_path / os.urandom(4).hex()
    for moment in (["sold-out", "book", "hotel"], ["silent", "cancel", "flight"]):
        saga = launch("travel_saga", "amqp", folder)
        assert moment in (line.split() for line in saga.stdout)
        saga.kill()
        assert saga.wait() == -9
    cancelled = [line.split() for line in lines_of(launch("travel_saga", "amqp", folder)) if "cancel" in line]
    assert [item for case, _, item in cancelled if case == "sold-out"] == ["hotel", "car"]
    assert [item for case, _, item in cancelled if case == "silent"] == ["flight", "hotel", "car"]


@pytest.mark.parametrize("broker", ["memory", "kafka", "amqp"])
@pytest.mark.parametrize(
    ("example", "ending"), [("channel_types", "got all 10"), ("plain_and_avro", "same model")]
)
def test_the_channel_examples_run_on_each_profile(launch, example, ending, broker):
    assert lines_of(launch(example, broker))[-1].endswith(ending)
