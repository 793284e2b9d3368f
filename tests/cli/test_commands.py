"""Each command as a process, on real brokers."""

import asyncio
import json
import signal
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import aio_pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from flowbridge import DoNotRetry, Event, wire
from flowbridge.connectors.inspection import Place, groups_among
from flowbridge.testing.contract import Site, assert_in_order_by_key, collect, numbered, numbers
from tests.process import wait_until

HOSTILE = "\x1b[2J\x9b[red]x[/red]\u202e"


def as_lines(events):
    return "".join(f"{wire.to_json(event)}\n" for event in events)


def fail_all(site, events, group="first"):
    bridge = site.bridge(group)

    @bridge.on()
    async def fail(event):
        raise DoNotRetry(f"{'odd' if event.data % 2 else 'even'} {HOSTILE}")

    with bridge.blocking:
        bridge.blocking.publish_many(events)
        wait_until(lambda: bridge.blocking.health().incoming["flow-in"].dead_lettered == len(events))


def test_help_loads_no_broker_library():
    command = [sys.executable, "-X", "importtime", "-m", "flowbridge", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert all(name in result.stdout for name in ("check", "send", "tail", "trace", "dlq", "run", "asyncapi"))
    assert not any(name in result.stderr for name in ("aiokafka", "aiormq", "aio_pika", "faststream"))


def test_check_creates_nothing_and_shows_the_backlog(cli):
    for _ in range(2):
        assert {row["status"] for row in cli.json("check")} == {"not created yet"}
    fail_all(cli.site, numbered(2))
    cli("send", input=as_lines(numbered(3)))
    inbox, _ = cli.json("check")
    assert [inbox[key] for key in ("channel", "group", "backlog", "dead_letters")] == [
        "flow-in",
        "first",
        3,
        2,
    ]
    assert "loopback-only" not in cli("check")
    cli("dlq", "replay", "--all")
    assert [cli.json("check")[0][key] for key in ("backlog", "status")] == [5, "no consumer"]


def test_check_tells_whether_anyone_reads(cli):
    cli("send", input=as_lines(numbered(3)))
    assert [(row["backlog"], row["status"]) for row in cli.json("check")][1] == (3, "no known group reads it")
    reader = cli.site.bridge(dead_letter=f"{cli.site.address}-failed")
    collect(reader)
    with reader.blocking:
        wait_until(lambda: {(row["backlog"], row["status"]) for row in cli.json("check")} == {(0, "ok")})


def test_check_is_not_misled_by_a_member_that_reads_another_topic(cli_for, kafka):
    cli, elsewhere = cli_for(kafka), Site(kafka.url).bridge()
    cli("send", input=as_lines(numbered(1)))
    received = collect(elsewhere)
    with elsewhere.blocking:
        elsewhere.blocking.publish_many(numbered(1))
        wait_until(lambda: received)
        assert cli.json("check")[0]["status"] == "no consumer"


def test_groups_are_told_from_those_of_a_longer_address():
    names = ["a", "a.x.y.dlq", "a.x.y.replay", "a.z.replay", "a.eu", "a.eu.acme.tax.dlq", "ab.w.dlq"]
    assert groups_among("a", names) == [Place("a", "x.y", "a.x.y.dlq"), Place("a", "z", "a.z.dlq")]


def test_an_id_and_a_key_that_look_alike_are_chosen_apart(cli_for, kafka):
    cli = cli_for(kafka)
    first, second = numbered(2)
    fail_all(cli.site, [first.replace(id="7"), second.replace(id="8", partitionkey="order:7")])
    for choice, chosen in [(["7"], "7"), (["--key", "7"], "8")]:
        assert [row["id"] for row in cli.json("dlq", "replay", "--dry-run", *choice)] == [chosen]


def test_check_fails_on_what_is_missing_unreachable_or_wrong(cli, unused_tcp_port):
    cli.configure("options = { declare = false }")
    assert "may not be created" in cli("check", code=1)
    cli.configure(f'[outgoing.audit]\nurl = "amqp://user:secret@127.0.0.1:{unused_tcp_port}"')
    report = cli("check", code=1)
    assert ("unreachable" in report, "secret" in report) == (True, False)
    cli.configure("concurency = 1")
    assert "Did you mean 'concurrency'" in cli("check", code=2)


def test_send_takes_one_event_or_what_tail_wrote(cli):
    odd = Event(type=HOSTILE, source="/s", data=b'{\n "a": 1.10}', datacontenttype="application/json")
    sent = [*numbered(3, keys=1), Event(type="b", source="/s", subject="key-0", data=b"\xff")]
    bridge = cli.site.bridge()
    received = collect(bridge)
    with bridge.blocking:
        machine = cli.start_until(
            "watching", "tail", "flow-out", "--json", "--count", 4, "--where", "subject=key-*"
        )
        person = cli.start_until("watching", "tail", "flow-in", "--count", 1, "--type", "*x*")
        bridge.blocking.publish_many([odd, *sent])
        lines, shown = machine.communicate(timeout=30)[0], person.communicate(timeout=30)[0]
        assert cli("send", input=lines) == "sent 4 events\n"
        one = ["--type", "t", "--source", "/cli", "--data", '{"a": 1.10}', "-a", "subject=a=b"]
        assert cli.json("send", "--channel", "flow-in", *one) == [{"sent": 1, "failed": 0}]
        wait_until(lambda: len(received) == 10)
    assert [event for event in received if event.subject == "key-0"] == sent * 2
    assert [(e.body, e.subject) for e in received if e.source == "/cli"] == [(b'{"a": 1.10}', "a=b")]
    assert r"\x1b[2J\x9b[red]x[/red]\u202e" in shown
    assert shown.strip().isprintable()


def test_send_names_each_bad_line_and_sends_nothing(cli):
    good = as_lines(numbered(1))
    report = cli("send", input=good + '{"type": "t"}\n' + good + '{"type": }\n' + good, code=2)
    assert "line 2: the required attribute 'source'" in report
    assert "line 4: this is not JSON" in report
    assert "nothing was sent" in report
    assert {row["status"] for row in cli.json("check")} == {"not created yet"}


def test_send_says_what_the_broker_refused(cli_for, kafka):
    events = numbered(3)
    events[1] = events[1].replace(data="x" * 2_000_000)
    report = cli_for(kafka)("send", input=as_lines(events), code=1)
    assert ("line 2: the topic" in report, "sent 2 events, and 1 not" in report) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["send", "--type", "t", "--source", "/s"], "memory broker, which no other process can reach"),
        (["send", "--type", "t", "--source", "/s", "--data", "{a: 1}"], "not the JSON"),
        (["send", "--type", "t"], "'source' is missing"),
        (["send"], "there is no event to send"),
        (["tail", "flow-ot"], "Did you mean 'flow-out'"),
        (["dlq", "replay"], "--all"),
        (["run"], "nothing to run"),
        (["run", "missing:bridge"], "no module 'missing'"),
        (["run", "json:bridge"], "has no 'bridge'"),
    ],
)
def test_a_mistake_is_named(cli_for, arguments, complaint):
    assert complaint in cli_for()(*arguments, code=2)


def test_tail_takes_nothing_from_what_waits_for_a_first_group(cli):
    tail = cli.start_until("does not exist yet", "tail", "flow-out", "--json", "--count", 4)
    sender, reader = cli.site.bridge(), cli.site.bridge()
    received = collect(reader)
    with sender.blocking:
        assert any("watching" in line for line in tail.stderr)
        sender.blocking.publish_many(numbered(3, keys=1))
        assert [json.loads(tail.stdout.readline())["data"] for _ in range(3)] == [0, 1, 2]
        with reader.blocking:
            wait_until(lambda: numbers(received) == [0, 1, 2])
            # It goes on showing events, now that a group gets them.
            wait_until(lambda: sender.blocking.publish(numbered(1, start=3)[0]) or tail.poll() is not None)
    assert (tail.returncode, json.loads(tail.stdout.readline())["data"]) == (0, 3)


def test_tail_reads_kafkas_history_and_joins_no_group(cli_for, kafka):
    cli = cli_for(kafka)
    cli("send", input=as_lines(numbered(1200, keys=7)))
    events = [wire.from_json(line) for line in cli("tail", "flow-in", "--no-follow", "--json").splitlines()]
    assert numbers(events) == list(range(1200))
    assert_in_order_by_key(events)
    assert len(cli("tail", "flow-in", "--from-start", "-n", 7).splitlines()) == 7
    assert cli.json("check")[0]["backlog"] == 1200
    interrupted = cli.start_until("watching", "tail", "flow-in")
    interrupted.send_signal(signal.SIGINT)
    assert (interrupted.wait(30), interrupted.stderr.read()) == (130, "")


def test_dead_letters_are_listed_shown_and_replayed_to_their_group_alone(cli):
    events, bystander = numbered(4, keys=1), cli.site.bridge("bystander")
    overheard = collect(bystander)
    with bystander.blocking:
        fail_all(cli.site, events)
        assert [row["id"] for row in cli.json("dlq", "list")] == [event.id for event in events]
        shown = cli("dlq", "show", events[0].id) + cli("dlq", "list")
        assert (r"even \x1b[2J\x9b[red]x[/red]" in shown, "\x1b" in shown) == (True, False)
        assert cli.json("dlq", "show", events[1].id)[0]["event"]["data"] == 1
        missing = cli("dlq", "show", "key-0", code=1)
        assert ("has the id 'key-0'" in missing, f"in '{cli.site.address}.first.dlq'" in missing) == (
            True,
            True,
        )
        assert [row["key"] for row in cli.json("dlq", "list", "--key", "key-0")] == ["key-0"] * 4
        assert "would replay 2 dead letters" in cli("dlq", "replay", "--reason", "ODD", "--dry-run")

        repaired = cli.site.bridge()
        received = collect(repaired)
        with repaired.blocking:
            assert "replayed 2 dead letters" in cli("dlq", "replay", "--reason", "odd")
            assert wait_until(lambda: len(received) == 2 and received) == events[1::2]
            assert len(cli.json("dlq", "replay", "--all")) == 2
            wait_until(lambda: len(received) == 4)
            assert (cli("dlq", "list"), cli.json("check")[0]["dead_letters"]) == ("0 dead letters\n", 0)
    assert (numbers(received), numbers(overheard)) == ([0, 1, 2, 3], [0, 1, 2, 3])


def test_a_replay_that_is_killed_loses_nothing(cli):
    fail_all(cli.site, numbered(1500, keys=1))
    replay = cli.start("dlq", "replay", "--all", "--json")
    assert replay.stdout.readline()  # it stalls once the pipe is full
    replay.kill()
    replay.wait()
    wait_until(lambda: cli.json("dlq", "replay", "--all"))
    assert cli.json("dlq", "list") == []
    repaired = cli.site.bridge()
    received = collect(repaired)
    with repaired.blocking:
        wait_until(lambda: set(numbers(list(received))) == set(range(1500)))


def test_a_plain_message_has_one_id_in_the_handler_the_list_and_the_replay(cli):
    cli.configure('plain = { type = "t", source = "/s" }')
    bridge, ids = cli.site.bridge(mode="plain", plain={"type": "t", "source": "/s"}), []

    @bridge.on()
    async def fail(event):
        ids.append(event.id)
        raise DoNotRetry

    with bridge.blocking:
        tail = cli.start_until("watching", "tail", "flow-in", "--json", "-n", 1)
        bridge.blocking.publish_many(numbered(1, keys=1))
        wait_until(lambda: bridge.blocking.health().incoming["flow-in"].dead_lettered)
        cli("dlq", "replay", ids[0])
        wait_until(lambda: len(ids) == 2)
    assert ids == [json.loads(tail.stdout.readline())["id"]] * 2


async def test_looking_at_dead_letters_neither_shuffles_nor_discards_them(amqp):
    place = Place(amqp.address, "first", f"{amqp.address}.first.dlq")
    async with await aio_pika.connect(amqp.url) as connection:  # with the default limit of 20 deliveries
        await (await connection.channel()).declare_queue(
            place.dead_letter, durable=True, arguments={"x-queue-type": "quorum"}
        )
    await asyncio.to_thread(fail_all, amqp, numbered(50, keys=1))
    async with amqp.connector() as connector:
        for _ in range(25):
            async with asyncio.timeout(30):
                while (await connector.inspector().state(place)).dead_letters < 50:
                    await asyncio.sleep(0.01)
            async with connector.inspector().dead_letters(place) as box:
                assert [wire.decode(each).data async for batch in box.read() for each in batch] == list(
                    range(50)
                )


def test_a_module_that_would_ignore_the_settings_file_is_refused(cli_for):
    cli = cli_for()
    (cli.folder / "own.py").write_text("from flowbridge import Bridge\nbridge = Bridge(service='other')")
    assert "sets 'service' itself" in cli("run", "own:bridge", code=2)


def test_trace_says_where_a_flow_stopped(cli):
    cause, effect = numbered(2)
    fail_all(cli.site, [cause, effect.replace(causationid=cause.id, correlationid="order-7")])
    told = cli("trace", "order-7")
    assert r"#2 test.numbered was dead-lettered by first: DoNotRetry: odd \x1b" in told
    assert [row.get("cause") for row in cli.json("trace", "order-7")[:2]] == [None, 1]
    report = cli("trace", "unknown", code=1)
    assert ("no event has" in report, "keeps no history" in report) == (True, cli.site.url.startswith("amqp"))


WORKER = """
import asyncio
from flowbridge import Bridge
bridge = Bridge()
@bridge.on()
async def handle(event):
    print(event.data, flush=True)
    await asyncio.sleep(event.data)
    print("done", flush=True)
"""


def test_run_serves_health_and_metrics_and_stops_gracefully(cli, unused_tcp_port):
    (cli.folder / "worker.py").write_text(WORKER)
    worker = cli.start_until("running on", "run", "worker:bridge", "--port", unused_tcp_port)

    def get(path):
        with build_opener(ProxyHandler({})).open(
            f"http://127.0.0.1:{unused_tcp_port}{path}", timeout=10
        ) as answer:
            return answer.read().decode()

    cli("send", input=as_lines(numbered(2, keys=1)))
    assert [worker.stdout.readline() for _ in range(3)] == ["0\n", "done\n", "1\n"]
    families = text_string_to_metric_families(get("/metrics"))
    samples = {
        each.name: each.value
        for family in families
        for each in family.samples
        if each.labels.get("channel") == "flow-in"
    }
    assert json.loads(get("/readyz"))["ok"] is json.loads(get("/livez"))["ok"] is True
    with pytest.raises(HTTPError, match="404"):
        get("/")
    worker.terminate()
    assert (worker.stdout.read(), worker.wait(30)) == ("done\n", 0)
    assert samples["flowbridge_handled_total"] == samples["flowbridge_handler_duration_seconds_count"] >= 1
    assert samples["flowbridge_dead_lettered_total"] == samples["flowbridge_lag"] == 0
    assert {"flowbridge_in_flight", "flowbridge_retried_total", "flowbridge_unmatched_total"} < set(samples)
    assert cli.json("check")[0]["backlog"] == 0


def test_run_forwards_by_settings_alone(cli_for, kafka, url_of):
    cli, far = cli_for(kafka), Site(url_of("amqp"))
    cli.configure(
        f'incoming.flow-in.forward = "far"\n[outgoing.far]\nurl = "{far.url}"\naddress = "{far.address}"'
    )
    cli("send", input=as_lines(numbered(5)))
    cli.start_until('"message": "running on', "run", "--json")
    reader = far.bridge()
    received = collect(reader)
    with reader.blocking:
        wait_until(lambda: numbers(received) == list(range(5)))


def test_run_logs_a_clients_repeated_complaint_once(cli_for, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import contextlib, logging, flowbridge, asyncio\n"
        "bridge = flowbridge.Bridge()\n"
        "@bridge.add_service\n"
        "@contextlib.asynccontextmanager\n"
        "async def complain():\n"
        "    for name in ['aiokafka.conn', 'nats_mine'] * 3:\n"
        "        logging.getLogger(name).error('no connection')\n"
        "    asyncio.ensure_future(bridge.stop())\n"
        "    yield\n"
    )
    _, logged = cli_for().start("run", "noisy:bridge").communicate(timeout=60)
    assert (logged.count("aiokafka.conn: no connection"), logged.count("mine: no connection")) == (1, 3)
