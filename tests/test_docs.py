import re
import subprocess
import sys
import tomllib

import pytest

from flowbridge import Bridge, Event, Settings
from flowbridge.connectors.amqp.options import AmqpOptions
from flowbridge.connectors.kafka.options import KafkaOptions
from flowbridge.connectors.memory import MemoryOptions
from tests.sandbox import ROOT


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.mark.parametrize("page", ["README.md", "docs/sql.md"])
def test_the_sample_program_prints_what_it_says(page, tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", block(page, "python")], cwd=tmp_path, text=True)
    assert printed == block(page, "text")


@pytest.mark.parametrize("page", ["docs/testing.md", "docs/connectors.md"])
def test_the_sample_tests_pass_in_a_users_project(page, tmp_path):
    (tmp_path / "test_sample.py").write_text(block(page, "python"))
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_sample_routes_load():
    bridge = Bridge(**tomllib.loads(block("docs/channels.md", "toml")))
    assert bridge.prepare(Event(type="com.acme.order.placed", source="/s", region="nl"))[1] == (
        "orders",
        "audit",
    )


def test_the_sample_settings_load():
    bridge = Bridge(**tomllib.loads(block("docs/settings.md", "toml")))
    assert list(bridge.settings.incoming_channels()) == ["flow-in", "flow-out"]


@pytest.mark.parametrize(
    ("page", "models"), [("settings", [Settings]), ("connectors", [MemoryOptions, KafkaOptions, AmqpOptions])]
)
def test_every_key_is_listed_with_its_default(page, models):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", text, re.MULTILINE))
    defaults = {key: value for model in models for key, value in model().model_dump(mode="json").items()}
    assert set(listed) == set(defaults)
    for key, default in defaults.items():
        if default not in (None, "", {}, []):
            assert tomllib.loads(f"value = {listed[key].strip('`')}")["value"] == default, key
