import asyncio
import hashlib
import hmac
import json
import subprocess
import sys
import traceback
from base64 import urlsafe_b64encode
from urllib.request import ProxyHandler, Request, build_opener

import pulsar
import pytest
from faststream.security import SASLPlaintext

from flowbridge import BrokerError, DoNotRetry, Event, PublishError, SettingsError, wire
from flowbridge.connectors.pulsar import PulsarConnector, holds
from flowbridge.errors import MessageRefused
from flowbridge.testing.contract import Site, assert_in_order_by_key, collect, numbered, numbers, until
from tests.ledger import dead_letters_of
from tests.sandbox import PASSWORD, USER


@pytest.fixture(scope="module")
def broker(sandboxes):
    return sandboxes("pulsar")


@pytest.fixture
def site(broker):
    return Site(broker.url)


@pytest.fixture
def admin(broker):
    def call(method, path, body=None):
        url = f"http://127.0.0.1:{broker.port('http')}/admin/v2/persistent/public/default/{path}"
        request = Request(url, body, {"Content-Type": "application/json"}, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
            return json.loads(response.read() or "null")

    return call


@pytest.fixture
def apply_retention(admin):
    """Has the broker delete now what it would delete in time."""

    def apply(address):
        admin("PUT", f"{address}/unload")
        admin("POST", f"{address}/trim")

    return apply


@pytest.fixture
def plain_client(broker):
    client = pulsar.Client(broker.url, logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, "/dev/null"))
    yield client
    client.close()


def replicas(broker, subscription_type):
    site = Site(broker.url, {"subscription_type": subscription_type})
    return site, site.bridge(), site.bridge()


async def first_events(bridge, count):
    received = collect(bridge)
    async with bridge:
        await until(lambda: len(received) >= count)
    return received


async def test_by_default_each_replica_gets_some_keys_whole(site):
    one, two = site.bridge(), site.bridge()
    got_one, got_two = collect(one), collect(two)
    async with one, two:
        await one.publish_many(numbered(300, keys=60))
        await until(lambda: len(got_one + got_two) == 300)
    assert got_one
    assert got_two
    assert not {event.subject for event in got_one} & {event.subject for event in got_two}


async def test_a_shared_subscription_spreads_even_one_key(broker):
    _, one, two = replicas(broker, "shared")
    got_one, got_two = collect(one), collect(two)
    async with one, two:
        await one.publish_many(numbered(500, keys=1))
        await until(lambda: len(got_one + got_two) == 500)
    assert got_one
    assert got_two
    assert numbers(got_one + got_two) == list(range(500))


async def test_an_exclusive_subscription_refuses_a_second_replica(broker):
    _, one, two = replicas(broker, "exclusive")
    received, _ = collect(one), collect(two)
    async with one:
        with pytest.raises(BrokerError, match="ConsumerBusy"):
            await two.start()
        await one.publish_many(numbered(10))
        await until(lambda: len(received) == 10)


async def test_on_a_failover_subscription_one_replica_stands_by(broker):
    _, one, two = replicas(broker, "failover")
    got_one, got_two = collect(one), collect(two)
    async with one, two:
        await one.publish_many(numbered(50, keys=50))
        await until(lambda: 50 in (len(got_one), len(got_two)))
        active, standby, got = (one, two, got_two) if got_one else (two, one, got_one)  # the broker chooses
        await active.stop()
        await standby.publish_many(numbered(50, keys=50, start=50))
        await until(lambda: len(got) >= 50)
    assert numbers(got) == list(range(50, 100))


@pytest.mark.parametrize(("options", "kept"), [({}, [0, 1, 2]), ({"hold_days": 0}, [2])])
async def test_early_events_outlast_retention_only_by_their_hold(broker, apply_retention, options, kept):
    site = Site(broker.url, options)
    await site.publish(numbered(2, keys=1))
    apply_retention(site.address)
    await site.publish(numbered(1, keys=1, start=2))
    assert numbers(await first_events(site.bridge(), len(kept))) == kept


async def test_dead_letters_outlast_retention_and_their_readers(broker, admin, apply_retention):
    site = Site(broker.url, {"hold_days": 0})
    bridge, address = site.bridge(), f"{site.address}.first.dlq"

    @bridge.on()
    async def refuse(_):
        raise DoNotRetry("no")

    async with bridge:
        await bridge.publish_many(numbered(3))
        await until(lambda: bridge.health().incoming["flow-in"].dead_lettered == 3)
    apply_retention(address)
    assert numbers(await first_events(dead_letters_of(site), 3)) == [0, 1, 2]
    assert admin("GET", f"{address}/stats")["subscriptions"][holds.DEAD_LETTERS]["msgBacklog"] == 3


async def test_a_group_removes_the_hold_and_keeps_the_events(site, admin, apply_retention, monkeypatch):
    monkeypatch.setattr(holds, "_REMOVE_INTERVAL", 1)
    await site.publish(numbered(5))
    async with site.reading():
        await until(lambda: admin("GET", f"{site.address}/subscriptions") == ["first"])
    apply_retention(site.address)
    assert numbers(await first_events(site.bridge(), 5)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("hold_days", "kept"), [(7, 5), (1e-9, 0)])
async def test_a_publisher_trims_the_hold_by_age(broker, admin, monkeypatch, hold_days, kept):
    site = Site(broker.url, {"hold_days": hold_days})
    await site.publish(numbered(5))
    turns = []

    async def noting(start, *arguments, answer=holds.answer):
        turns.append((start.__name__, await answer(start, *arguments)))

    monkeypatch.setattr(holds, "_TRIM_INTERVAL", 4)
    monkeypatch.setattr(holds, "answer", noting)
    async with site.bridge():
        await until(lambda: ("trim", pulsar.Result.Ok) in turns)
    assert admin("GET", f"{site.address}/stats")["subscriptions"][holds.UNCLAIMED]["msgBacklog"] == kept


async def test_a_partitioned_topic_holds_early_events_and_keeps_their_order(site, admin, apply_retention):
    admin("PUT", f"{site.address}/partitions", b"3")
    await site.publish(numbered(300, keys=20))
    for partition in range(3):
        apply_retention(f"{site.address}-partition-{partition}")
    received = await first_events(site.bridge(), 300)
    assert numbers(received) == list(range(300))
    assert_in_order_by_key(received)
    subscription = admin("GET", f"{site.address}/partitioned-stats")["subscriptions"]["first"]
    assert subscription["msgBacklog"] == 0


async def test_another_client_reads_what_is_sent(site, plain_client):
    await site.publish([Event(type="a.b", source="/s", id="1", subject="é", data={"n": 1})])
    consumer = plain_client.subscribe(site.address, "other", initial_position=pulsar.InitialPosition.Earliest)
    message = consumer.receive(30_000)
    expected = {"ce_specversion": "1.0", "ce_id": "1", "ce_type": "a.b", "content-type": "application/json"}
    assert expected.items() <= message.properties().items()
    assert (message.partition_key(), message.data()) == ("é", b'{"n":1}')


async def test_part_of_another_producers_batch_can_be_acknowledged(site, plain_client):
    producer = plain_client.create_producer(
        site.address, batching_enabled=True, batching_max_publish_delay_ms=60_000
    )
    async with site.reading() as inbox:
        for event in numbered(4):
            message = wire.encode(event, "binary", PulsarConnector.binding)
            producer.send_async(message.body, None, dict(message.headers), "key")
        producer.flush()
        await until(lambda: len(inbox.deliveries) == 4)
        assert inbox.deliveries[3].origin()["message-id"].endswith(",3)")
        inbox.deliveries[0].acknowledge()
        inbox.deliveries[2].acknowledge()
    assert numbers(await first_events(site.bridge(), 2)) == [1, 3]


async def test_a_message_that_cannot_be_sent_is_refused_alone(site):
    messages = [wire.Message([("a", b"\xff")]), wire.Message([("a", b"b")], b"", key=b"\xff\x00")]
    async with site.reading() as inbox, site.connector() as connector:
        sender = await connector.sender(site.address)
        errors = await sender.send(messages)
        await sender.close()
        await until(lambda: inbox.deliveries)
    assert {index: type(error) for index, error in errors.items()} == {0: MessageRefused}
    assert [(each.headers, each.body, each.key) for each in inbox.deliveries] == [
        ([("a", "b")], b"", b"\xff\x00")
    ]


async def test_an_event_past_the_brokers_limit_is_refused_alone(site):
    first, last = numbered(2, keys=1)
    with pytest.raises(PublishError, match="maxMessageSize") as raised:
        await site.publish([first, Event(type="big", source="/s", data=bytes(6_000_000)), last])
    assert [(each.position, type(each.error)) for each in raised.value.failures] == [(1, MessageRefused)]
    assert await first_events(site.bridge(), 2) == [first, last]


async def test_an_address_may_name_its_namespace(broker, site):
    await site.publish(numbered(1))
    elsewhere = Site(broker.url, {"namespace": "no/such"})
    with pytest.raises(BrokerError, match="Namespace not found"):
        await elsewhere.publish(numbered(1))
    assert numbers(await first_events(elsewhere.bridge(address=f"public/default/{site.address}"), 1)) == [0]
    with pytest.raises(SettingsError, match="not a persistent topic"):
        await site.bridge(address="non-persistent://public/default/a").start()


END_IN_MID_FLOW = """
import asyncio, sys
from flowbridge.testing.contract import Site, collect, numbered, until

bridge = Site(sys.argv[1]).bridge()
received = collect(bridge)

async def abandon():
    await bridge.start()
    publishing = asyncio.create_task(bridge.publish_many(numbered(20_000, keys=9)))
    await until(lambda: received)

if sys.argv[2] == "never stopped":
    asyncio.run(abandon())
else:
    bridge.blocking.start()
    bridge.blocking.publish_many(numbered(2000, keys=9))
"""


@pytest.mark.parametrize("bridge", ["stopped at exit", "never stopped"])
def test_the_client_neither_prints_nor_crashes_when_a_program_ends(broker, bridge):
    command = [sys.executable, "-c", END_IN_MID_FLOW, broker.url, bridge]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr


def token_signed_with(secret):
    def encode(data):
        return urlsafe_b64encode(data).rstrip(b"=")

    claims = encode(b'{"alg":"HS256"}') + b"." + encode(json.dumps({"sub": USER}).encode())
    signature = hmac.digest(hashlib.sha256(secret.encode()).digest(), claims, "sha256")
    return (claims + b"." + encode(signature)).decode()


@pytest.fixture
def secured(broker, certificates):
    def site(host="127.0.0.1", **options):
        tls = {"ca_file": certificates / "ca.pem"}
        return Site(f"pulsar://{host}:{broker.port('tls')}", {"tls": tls} | options)

    return site


@pytest.mark.parametrize("login", ["password", "password_file", "url", "token", "token_file", "certificate"])
async def test_a_login_over_tls(secured, certificates, admin, tmp_path, login):
    secret = tmp_path / "secret"
    secret.write_text(f"{token_signed_with(PASSWORD) if 'token' in login else PASSWORD}\n")
    options = {
        "password": {"username": USER, "password": PASSWORD},
        "password_file": {"username": USER, "password_file": secret},
        "url": {"host": f"{USER}:{PASSWORD}@127.0.0.1"},
        "token": {"token": token_signed_with(PASSWORD)},
        "token_file": {"token_file": secret},
        "certificate": {
            "tls": {"ca_file": certificates / "ca.pem", "cert_file": certificates / "client.pem"}
        },
    }
    site = secured(**options[login])
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(1))
        await until(lambda: received)
        [consumer] = admin("GET", f"{site.address}/stats")["subscriptions"]["first"]["consumers"]
    assert consumer["appId"] == ("client" if login == "certificate" else USER)


async def test_a_wrong_secret_is_refused_and_not_shown(secured, caplog, capfd):
    caplog.set_level("DEBUG")
    password, token = "not-the-password", token_signed_with("another key")

    async def refusal(site):
        with pytest.raises(BrokerError, match="wrong login") as raised:
            await site.bridge().start()
        return "".join(traceback.format_exception(raised.value))

    sites = (
        secured(username=USER, password=password),
        secured(f"{USER}:{password}@127.0.0.1"),
        secured(token=token),
    )
    shown = "".join([*await asyncio.gather(*map(refusal, sites)), caplog.text, *capfd.readouterr()])
    assert password not in shown
    assert token not in shown


async def test_an_untrusted_certificate_and_a_wrong_host_name_are_refused(secured, certificates):
    for site in (
        secured(tls=True),
        secured(tls={"ca_file": certificates / "other-ca.pem"}),
        secured("localhost"),
    ):
        with pytest.raises(BrokerError, match="certificate is refused"):
            await site.bridge().start()


@pytest.mark.parametrize(
    ("place", "options", "complaint"),
    [
        ("127.0.0.1:1", {"security": SASLPlaintext("user", "hush")}, "options.security"),
        ("127.0.0.1:1", {"tls": {"cert_file": "a.pem", "key_password": "hush"}}, "key_password"),
        ("127.0.0.1:1", {"tls": {"key_file": "a.pem"}}, "cert_file"),
        ("127.0.0.1:1", {"tls": {"cert_file": "missing.pem"}}, "missing.pem"),
        ("127.0.0.1:1", {"password": "hush"}, "both options.username"),
        ("user:hush@127.0.0.1:1", {"token": "hush"}, "not both"),
        ("127.0.0.1:1", {"token_file": "missing"}, "cannot read the secret"),
        ("127.0.0.1:1/tenant/namespace", {}, "no path"),
        ("127.0.0.1:hush", {}, "host:port"),
    ],
)
async def test_what_the_client_would_ignore_is_refused(place, options, complaint):
    with pytest.raises(SettingsError, match=complaint) as raised:
        await Site(f"pulsar://{place}", options).bridge().start()
    assert "hush" not in str(raised.value)
