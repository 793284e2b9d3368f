import subprocess
import sys
import traceback

import pytest

from flowbridge import Bridge, Settings, SettingsError
from tests.sandbox import ROOT

PROFILE = """
service = "orders"
url = "kafka://one:9092"
retry = { attempts = 3, delay = 1 }
options = { partitions = 2, declare = false }

[incoming.flow-in]
address = "orders.commands"
retry = { attempts = 9 }
options = { partitions = 4 }

[incoming.audit-log]
group = "audit"

[outgoing.flow-lifecycle-out]
url = "amqp://audit.internal"
"""


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "flowbridge.toml"
    path.write_text(PROFILE)
    return path


def test_three_channels_exist_without_being_named():
    settings = Settings()
    assert list(settings.incoming_channels()) == ["flow-in"]
    assert [channel.address for channel in settings.outgoing_channels().values()] == [
        "flow-out",
        "flow-lifecycle-out",
    ]


def test_top_level_keys_are_defaults_key_by_key(profile):
    settings = Bridge.from_file(profile).settings
    inbox, audit = settings.incoming_channels().values()
    assert (inbox.retry.attempts, inbox.retry.delay, audit.retry.attempts) == (9, 1, 3)
    assert inbox.options == {"partitions": 4, "declare": False}
    assert (inbox.dead_letter, audit.dead_letter) == ("orders.commands.orders.dlq", "audit-log.audit.dlq")
    assert (inbox.unmatched, audit.unmatched) == ("dead-letter", "skip")
    assert settings.outgoing_channels()["flow-lifecycle-out"].options == {}


def test_arguments_beat_the_environment_which_beats_the_file(profile, monkeypatch):
    monkeypatch.setenv("FLOWBRIDGE_SERVICE", "from-environment")
    monkeypatch.setenv("FLOWBRIDGE_URL", "kafka://two:9092")
    monkeypatch.setenv("FLOWBRIDGE_INCOMING__FLOW_IN__RETRY__DELAY", "7")
    monkeypatch.setenv("FLOWBRIDGE_INCOMING__AUDIT_LOG__CONCURRENCY", "2")
    monkeypatch.setenv("FLOWBRIDGE_OPTIONS__PASSWORD", "123456")
    monkeypatch.setenv("FLOWBRIDGE_SERVICE_HOST", "set by Kubernetes")
    inbox, audit = Bridge.from_file(profile, service="from-argument").settings.incoming_channels().values()
    assert (inbox.group, inbox.url, inbox.address) == ("from-argument", "kafka://two:9092", "orders.commands")
    assert (inbox.retry.attempts, inbox.retry.delay, audit.concurrency) == (9, 7, 2)
    assert inbox.options["password"] == "123456"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"servise": "a"}, "unknown key 'servise'. Did you mean 'service'"),
        (
            {"incoming": {"flow-in": {"adress": "a"}}},
            "incoming.flow-in: unknown key 'adress'. Did you mean 'address'",
        ),
        ({"retry": {"atempts": 1}}, "Did you mean 'attempts'"),
        ({"outgoing": {"flow_out": {}}}, "Did you mean 'flow-out'"),
        ({"dead_letter": "flow-in"}, "its own dead letters"),
        ({"concurrency": 0}, "concurrency: .* 1"),
        ({"mode": "json"}, "'binary', 'structured' or 'plain'"),
        ({"instance_attribute": "flowId"}, "lower-case"),
        ({"url": "kafak://host"}, "scheme 'kafak'. Did you mean 'kafka'"),
        ({"url": "localhost:9092"}, "kafka://localhost:9092"),
        ({"url": "kafka://"}, "needs a host"),
        ({"url": "kafka://host:port"}, "numeric port"),
        ({"url": "kafka://host/topic"}, "no path"),
        ({"url": "amqps://host/?no_verify_ssl=1"}, "options.tls"),
        ({"url": "kafka://host", "options": {"partitons": 1}}, "Did you mean 'partitions'"),
    ],
)
def test_a_wrong_setting_names_the_cause_and_the_fix(arguments, message):
    with pytest.raises(SettingsError, match=message):
        Bridge(**arguments)


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("FLOWBRIDGE_ULR", "kafka://host")
    with pytest.raises(SettingsError, match="Did you mean FLOWBRIDGE_URL"):
        Bridge()


def test_a_file_saved_on_windows_reads_the_same(profile):
    clean = Settings(profile)
    profile.write_text(PROFILE, encoding="utf-8-sig", newline="\r\n")
    assert Settings(profile) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"\n", "empty"), (b"url = kafka", "line 1"), ("a=1".encode("utf-16"), "UTF-8")],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    path = tmp_path / "mine.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(SettingsError, match=f"mine.toml.*{message}"):
        Settings(path)


SECRET = "hunter2"


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": f"amqp://user:{SECRET}@host", "concurrency": 0},
        {"url": f"amqp://user:{SECRET}/x@host"},
        {"url": f"amqp://user:{SECRET}"},
        {"url": f"kafka://user:{SECRET}"},
        {"url": f"nope://user:{SECRET}@host"},
        {"ulr": f"amqp://user:{SECRET}@host"},
        {"url": "kafka://host", "options": {"pasword": SECRET}},
        {"url": "kafka://host", "options": {"password": [SECRET]}},
    ],
    ids=range(8),
)
def test_errors_show_no_password(arguments):
    with pytest.raises(SettingsError) as raised:
        Bridge(**arguments)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_repr_shows_no_password():
    bridge = Bridge(f"amqp://user:{SECRET}@host:5672/vhost", options={"password": SECRET})
    shown = f"{bridge!r} {bridge.settings!r} {bridge.settings} {bridge.settings.incoming_channels()}"
    assert "amqp://host:5672/vhost" in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    ("name", "loaded"), [("memory", "[]"), ("kafka", "['aiokafka']"), ("amqp", "['aiormq']")]
)
def test_a_profile_loads_only_its_own_library(name, loaded):
    program = (
        f"import sys, flowbridge; flowbridge.Bridge.from_file('channels/{name}.toml');"
        "print([name for name in ('aiokafka', 'aiormq', 'faststream') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == loaded


def test_a_login_does_not_reach_another_broker():
    settings = Settings(
        url="amqp://main",
        options={"username": "main", "password": SECRET, "tls": True},
        outgoing={"flow-out": {"url": "amqp://main/vhost"}, "flow-lifecycle-out": {"url": "amqp://audit"}},
    )
    same, other = settings.outgoing_channels().values()
    assert (same.options["password"], other.options) == (SECRET, {"tls": True})
    assert SECRET not in settings.model_dump_json()


def test_a_url_keeps_its_password_out_of_any_text():
    settings = Settings(url="amqp://user:hunter2@host/")
    url = settings.incoming_channels()["flow-in"].url
    assert "hunter2" not in f"{url} {url!s} {url:>40} {settings.model_dump()} {settings}"
    assert url.whole == "amqp://user:hunter2@host/"


def test_no_login_option_reaches_a_broker_on_other_hosts():
    options = {"credentials_file": "a.creds", "token_file": "token", "replicas": 3}
    settings = Settings(url="nats://one", options=options, outgoing={"far": {"url": "nats://two"}})
    assert settings.outgoing_channels()["far"].options == {"replicas": 3}
