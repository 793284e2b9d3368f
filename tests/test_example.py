import os
import subprocess
import sys

import pytest

from tests.sandbox import ROOT


@pytest.mark.parametrize("name", ["memory", "kafka", "amqp"])
def test_the_order_approval_runs_on_each_profile(name, url_of):
    result = subprocess.run(
        [sys.executable, "examples/order_approval.py", f"channels/{name}.toml"],
        cwd=ROOT,
        env=os.environ | {"FLOWBRIDGE_URL": url_of(name)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    *rows, last = [line.split() for line in result.stdout.splitlines()]

    def types(channel):
        return [row[1] for row in rows if row[0] == channel]

    assert types("flow-in") == ["com.acme.order.placed", "com.acme.order.approved"]
    assert types("flow-out") == ["com.acme.order.approval-requested", "com.acme.order.confirmed"]
    assert [each.split(".")[3] for each in types("flow-lifecycle-out")] == [
        "started",
        "suspended",
        "resumed",
        "completed",
    ]
    assert {row[2] for row in rows[1:]} == {f"approval-{last[1]}"}
