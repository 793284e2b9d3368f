from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbridge import Bridge, Event, InvalidEvent, MessageRefused, PublishError, SettingsError
from flowbridge.sql import Store
from flowbridge.testing import Harness
from flowbridge.testing.contract import collect, until

CHANNELS = {name: {} for name in ("orders", "eu", "audit")}
ROUTES = """
[outgoing]
orders = {}
eu = {}
audit = {}

[[routes]]
type = "order.*"
region = ["nl", "de"]
channel = ["eu", "audit"]

[[routes]]
type = ["order.placed", "*.refunded"]
channel = "orders"

[[routes]]
urgent = true
priority = 1
channel = "audit"
"""
STARTED = "io.serverlessworkflow.workflow.started.v1"


def event(type, **attributes):
    return Event(type=type, source="/s", **attributes)


@pytest.fixture
def profile(tmp_path):
    (path := tmp_path / "routes.toml").write_text(ROUTES)
    return path


@pytest.mark.parametrize(
    ("sent", "channels"),
    [
        (event("order.placed", region="nl"), ["eu", "audit"]),
        (event("order.placed", region="us"), ["orders"]),
        (event("payment.refunded"), ["orders"]),
        (event("order.paid"), ["flow-out"]),
        (event("other", urgent=True, priority="1"), ["audit"]),
        (event("other", urgent=False, priority=1), ["flow-out"]),
        (event(STARTED), ["flow-lifecycle-out"]),
    ],
)
async def test_the_first_route_that_matches_wins(profile, sent, channels):
    async with Harness(profile) as harness:
        await harness.bridge.publish(sent)
        await harness.bridge.publish_many([sent])
    names = [*CHANNELS, "flow-out", "flow-lifecycle-out"]
    assert [name for name in names if harness.published(channel=name)] == channels
    assert harness.published() == [sent] * 2 * len(channels)


def test_a_route_in_code_may_read_the_data_and_comes_first(profile):
    bridge = Bridge.from_file(profile)
    bridge.add_route(lambda event: event.data["total"] > 100, "audit")
    assert bridge.prepare(event("order.placed", data={"total": 101}))[1] == ("audit",)
    assert bridge.prepare(event("order.placed", data={"total": 1}))[1] == ("orders",)
    assert bridge.prepare(event("order.placed"), channel="eu")[1] == ("eu",)


def test_no_route_brings_back_lifecycle_events_that_are_off():
    routes = [{"type": STARTED, "channel": "flow-lifecycle-out"}, {"channel": "audit"}]
    bridge = Bridge(lifecycle=False, outgoing=CHANNELS, routes=routes)
    assert [bridge.prepare(event(each))[1] for each in (STARTED, "a")] == [(), ("audit",)]


words = st.text("ab", min_size=1, max_size=3)
patterns = st.lists(
    st.lists(st.sampled_from([*"ab*?", "[!a]"]), min_size=1, max_size=3).map("".join), min_size=1
)
conditions = st.dictionaries(st.sampled_from(["type", "subject", "region"]), patterns)


@given(st.lists(conditions, max_size=5), words, st.none() | words, st.none() | words)
def test_the_router_agrees_with_trying_each_route(routes, type, subject, region):
    outgoing = {f"c{number}": {} for number in range(5)}
    bridge = Bridge(outgoing=outgoing, routes=[{**each, "channel": f"c{n}"} for n, each in enumerate(routes)])
    sent = event(type, subject=subject, region=region)
    values = sent.get_attributes()
    matching = (
        f"c{number}"
        for number, route in enumerate(routes)
        if all(name in values and any(fnmatchcase(values[name], p) for p in route[name]) for name in route)
    )
    assert bridge.prepare(sent)[1] == (next(matching, "flow-out"),)


@pytest.mark.parametrize(
    ("route", "complaint"),
    [
        ({"type": "a", "channel": "order"}, "Did you mean 'orders'"),
        ({"type": "a"}, "routes.0.channel: Field required"),
        ({"types": "a", "channel": "eu"}, "Did you mean 'type'"),
        ({"type": "a", "channels": ["eu"]}, "Did you mean 'channel'"),
        ({"type": [], "channel": "eu"}, "at least 1 item"),
        ({"tenant_id": "a", "channel": "eu"}, "'tenant_id' cannot name an attribute"),
        ({"data": {"total": 1}, "channel": "eu"}, "'data' cannot name an attribute"),
    ],
)
def test_a_route_that_could_not_work_fails_at_once(route, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Bridge(outgoing=CHANNELS, routes=[route])


async def test_an_event_that_one_of_its_channels_refuses_is_reported_once():
    class Refuser:
        async def publish(self, event):
            raise MessageRefused("no")

        async def close(self):
            pass

    bridge = Bridge(outgoing=CHANNELS, routes=[{"channel": list(CHANNELS)}])
    for name in ("eu", "audit"):
        bridge.replace_publisher(Refuser(), channel=name)
    async with bridge:
        with pytest.raises(PublishError, match="on 'eu'"):
            await bridge.publish(event("a"))
        with pytest.raises(PublishError) as raised:
            await bridge.publish_many([event("a"), event("b")])
    assert [failure.position for failure in raised.value.failures] == [0, 1]


@pytest.mark.parametrize("limit", [{"types": ["order.*"]}, {"max_event_bytes": 10}])
async def test_what_one_channel_cannot_take_goes_to_none(limit, tmp_path):
    bridge = Bridge(outgoing={"audit": {}, "orders": limit}, routes=[{"channel": ["audit", "orders"]}])
    store = Store(bridge, f"sqlite:///{tmp_path}/a.db")
    async with Harness(bridge) as harness:
        with pytest.raises(InvalidEvent, match=next(iter(limit))):
            await bridge.publish(event("payment.captured"))
        with pytest.raises(PublishError):
            await bridge.publish_many([event("payment.captured")])
        with pytest.raises(InvalidEvent), store.begin() as transaction:
            store.publish(transaction, event("payment.captured"))
    assert not harness.published()


async def test_routes_and_datatype_channels_on_each_broker(site):
    orders = {"address": f"{site.address}-orders"}
    sender = site.bridge(outgoing={"orders": orders}, routes=[{"type": "order.*", "channel": "orders"}])
    receiver = site.bridge(incoming={"flow-in": orders | {"types": "order.placed"}})
    received = collect(receiver)
    async with receiver, sender:
        await sender.publish_many(
            event(each, subject="k") for each in ("other", "order.paid", "order.placed")
        )
        await until(lambda: received and receiver.health().incoming["flow-in"].dead_lettered == 1)
    assert [each.type for each in received] == ["order.placed"]
