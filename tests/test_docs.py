import re
import subprocess
import sys
import tomllib
from importlib.metadata import entry_points

import pytest

from flowbridge import Bridge, Event, Settings
from flowbridge.connectors.memory import MemoryOptions
from flowbridge.connectors.security import SecurityOptions
from tests.sandbox import ROOT


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.mark.parametrize("page", ["README.md", "docs/sql.md"])
def test_the_sample_program_prints_what_it_says(page, tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", block(page, "python")], cwd=tmp_path, text=True)
    assert printed == block(page, "text")


@pytest.mark.parametrize("page", ["docs/testing.md", "docs/connectors/writing.md"])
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


def defaults_on(page):
    if page == "settings":
        return Settings().model_dump(mode="json")
    if page == "connectors":
        return MemoryOptions().model_dump(mode="json") | SecurityOptions().model_dump(mode="json")
    scheme = page.removeprefix("connectors/").replace("rabbitmq", "amqp")
    options = entry_points(group="flowbridge.connectors")[scheme].load().Options()
    return options.model_dump(mode="json", exclude=set(SecurityOptions.model_fields))


@pytest.mark.parametrize(
    "page",
    [
        "settings",
        "connectors",
        *(f"connectors/{name}" for name in ["kafka", "rabbitmq", "amqp1", "nats", "pulsar"]),
    ],
)
def test_every_key_is_listed_with_its_default(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", text, re.MULTILINE))
    defaults = defaults_on(page)
    assert set(listed) == set(defaults)
    for key, default in defaults.items():
        if default not in (None, "", {}, []):
            assert tomllib.loads(f"value = {listed[key].strip('`')}")["value"] == default, key


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {path}#{anchor}"
