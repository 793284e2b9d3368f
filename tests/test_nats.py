import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import nats
import pytest
from faststream.security import SASLPlaintext

from flowbridge import BrokerError, DoNotRetry, Event, PublishError, SettingsError
from flowbridge.cli.common import inspecting
from flowbridge.connectors.nats import feed
from flowbridge.testing.contract import Site, collect, numbered, numbers, until
from tests.ledger import dead_letters_of
from tests.sandbox import PASSWORD, USER

REQUIRED = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "/peer", "ce-type": "a.b"}
FORKING = """
import os, sys, time
from flowbridge import Bridge

bridge = Bridge(sys.argv[1], address=sys.argv[2], service="first", lifecycle=False)
handled = os.open("handled", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
bridge.subscribe(lambda event: (time.sleep(0.1), os.write(handled, b"%02d " % event.data)))
child = os.fork()
with bridge.blocking:
    while os.fstat(handled).st_size < 150:
        time.sleep(0.05)
if child:
    os.waitpid(child, 0)
"""


@pytest.fixture
def site(url_of):
    return Site(url_of("nats"))


@asynccontextmanager
async def jetstream(site):
    async with await nats.connect(site.url) as client:
        yield client.jetstream()


async def stored(site, subject):
    async with jetstream(site) as peer:
        name = await peer.find_stream_name_by_subject(subject)
        last = (await peer.stream_info(name)).state.last_seq
        return [await peer.get_msg(name, sequence) for sequence in range(1, last + 1)]


async def test_attributes_are_written_as_the_binding_says(site):
    await site.publish([Event(type="a.b", source="/s", subject='Euro € "5%"\r\n', data={"n": 1})])
    [message] = await stored(site, site.address)
    assert message.headers["ce-subject"] == "Euro%20%E2%82%AC%20%225%25%22%0D%0A"
    assert message.headers["ce-datacontenttype"] == "application/json"
    assert json.loads(message.data) == {"n": 1}


async def test_what_other_producers_write_is_read(site):
    bridge = site.bridge()
    received = collect(bridge)
    attributes = {"CE-Subject": r'"caf%c3%a9 \"x\""', "ce-datacontenttype": "application/json"}
    envelope = {"specversion": "1.0", "id": "2", "source": "/peer", "type": "a.b", "data": 2}
    async with bridge, jetstream(site) as peer:
        await peer.publish(site.address, b"1", headers=REQUIRED | attributes)
        await peer.publish(site.address, json.dumps(envelope).encode())
        await peer.publish(site.address, b"3", headers=REQUIRED | {"ce-subject": "%C0%A0"})
        await until(lambda: len(received) == 2 and bridge.health().incoming["flow-in"].dead_lettered)
    assert {event.data: event.subject for event in received} == {1: 'café "x"', 2: None}
    [letter] = await stored(site, f"{site.address}.first.dlq")
    assert letter.headers["ce-subject"] == "%C0%A0"


async def test_headers_that_the_server_obeys_do_not_cost_a_dead_letter(site):
    bridge = site.bridge()

    @bridge.on()
    async def refuse(event):
        raise DoNotRetry

    async with bridge, jetstream(site) as peer:
        await peer.publish(site.address, b"x", stream=site.address, headers=REQUIRED | {"Nats-Msg-Id": "one"})
        await until(lambda: bridge.health().incoming["flow-in"].dead_lettered)
    [letter] = await stored(site, f"{site.address}.first.dlq")
    assert letter.headers["dead-letter-nats-msg-id"] == "one"


async def test_an_event_past_a_limit_is_refused_alone(site):
    sizes = [10, 1024 * 1024 - 50, 10]  # the second fits only without its headers
    events = [Event(type="a", source="/s", data=bytes(size)) for size in sizes]
    events.append(Event(type="a", source="/s", subject="x" * 70_000))
    with pytest.raises(PublishError, match="max_payload") as raised:
        await site.publish(events)
    assert [failure.position for failure in raised.value.failures] == [1, 3]
    assert len(await stored(site, site.address)) == 2


async def test_a_stream_that_exists_is_used_with_its_other_subjects(site):
    async with jetstream(site) as peer:
        await peer.add_stream(name=site.address, subjects=[f"{site.address}.>"])
        await peer.publish(f"{site.address}.other", b"not ours")
    site.address += ".orders"
    for start in (0, 5):
        bridge = site.bridge()
        received = collect(bridge)
        async with bridge:
            await bridge.publish_many(numbered(5, start=start))
            await until(lambda: len(received) >= 5)  # noqa: B023
        assert numbers(received) == list(range(start, start + 5))


async def test_a_stream_that_is_made_anew_is_read_from_its_start(site):
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(5))
        await until(lambda: len(received) == 5)
    async with jetstream(site) as peer:
        await peer.delete_stream(site.address)
    await site.publish(numbered(10, start=5))
    async with bridge:
        await until(lambda: len(received) == 15)
    assert numbers(received) == list(range(15))


async def test_a_group_keeps_its_place_through_a_changed_stream_and_a_restart(sandboxes):
    site = Site(sandboxes("nats").url)
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(5, keys=1))
        await until(lambda: len(received) == 5)
    async with jetstream(site) as peer:
        await peer.update_stream((await peer.stream_info(site.address)).config, max_age=3600)
    await sandboxes("nats").restart()
    async with bridge:
        await bridge.publish(numbered(1, keys=1, start=5)[0])
        await until(lambda: 5 in numbers(received))
    assert numbers(received) == list(range(6))


async def test_a_standby_waits_while_a_stopping_member_finishes(site, monkeypatch):
    monkeypatch.setattr(feed, "IDLE_LIMIT", 1)
    site.options = {"session_timeout": 2}
    first, second, calls = site.bridge(max_in_flight=1), site.bridge(), []

    async def slow(event):
        calls.append(event.data)
        await asyncio.sleep(3 if event.data < 2 else 0)

    first.subscribe(slow)
    second.subscribe(slow)
    async with first:
        await first.publish_many(numbered(3, keys=1))
        await until(lambda: calls == [0, 1])
        await second.start()
    try:
        await until(lambda: 2 in calls)
    finally:
        await second.stop()
    assert calls == [0, 1, 2]


async def test_what_cannot_keep_events_is_refused_at_the_start(site):
    async with jetstream(site) as peer:
        await peer.add_stream(name=site.address, subjects=[site.address], retention="interest")
    bridge = site.bridge()
    collect(bridge)
    with pytest.raises(BrokerError, match="needs `limits` retention"):
        await bridge.start()
    with pytest.raises(BrokerError, match=r"options\.declare is false"):
        await Site(site.url, {"declare": False}).bridge().start()
    with pytest.raises(SettingsError, match="without wildcards"):
        await site.bridge(address="orders.*").start()


async def test_any_of_the_servers_will_do(site, unused_tcp_port):
    site.url += f",127.0.0.1:{unused_tcp_port}"
    for _ in range(4):
        await site.publish(numbered(1))
    assert len(await stored(Site(site.url.partition(",")[0]), site.address)) == 4


async def test_use_ssl_without_a_context_still_means_tls(sandboxes):
    site = Site(sandboxes("nats").url, {"security": SASLPlaintext(USER, PASSWORD, use_ssl=True)})
    with pytest.raises(BrokerError, match="certificate verify failed"):
        await site.bridge().start()


async def test_a_message_that_is_turned_away_is_not_overtaken(site):
    bridge = site.bridge()
    received = collect(bridge)
    async with site.bridge() as publisher, jetstream(site) as peer:
        config = (await peer.stream_info(site.address)).config
        for start in range(0, 1200, 300):
            publishing = asyncio.create_task(publisher.publish_many(numbered(300, keys=1, start=start)))
            await peer.update_stream(config.evolve(subjects=[f"{site.address}-away"]))
            await peer.update_stream(config)
            await publishing
    async with bridge:
        await until(lambda: len(received) >= 1200)
    assert [event.data for event in received] == list(range(1200))


def test_bridges_forked_from_one_take_turns(site, tmp_path):
    asyncio.run(site.publish(numbered(50, keys=5)))
    subprocess.run(
        [sys.executable, "-c", FORKING, site.url, site.address], cwd=tmp_path, check=True, timeout=90
    )
    assert sorted(map(int, (tmp_path / "handled").read_text().split())) == list(range(50))


async def test_names_that_differ_only_in_a_dot_get_their_own_streams(site):
    for separator in "._":
        site.address = f"{site.address[:17]}{separator}in"
        await site.publish(numbered(1))
        assert len(await stored(site, site.address)) == 1


async def test_dead_letters_never_expire_though_their_reader_came_first(site):
    reader = dead_letters_of(site)
    collect(reader)
    async with reader, jetstream(site) as peer:
        assert not (await peer.stream_info(f"{site.address}_first_dlq")).config.max_age


async def test_what_happens_behind_a_full_window_is_noticed(site, monkeypatch, caplog):
    monkeypatch.setattr(feed, "IDLE_LIMIT", 1)
    bridge, gate, received = site.bridge(max_in_flight=1), asyncio.Semaphore(0), []

    @bridge.on()
    async def wait(event):
        received.append(event.data)
        await gate.acquire()

    async with bridge, jetstream(site) as peer:
        await bridge.publish_many(numbered(5, keys=1))
        await until(lambda: received)
        await peer.purge_stream(site.address, keep=1)
        gate.release()
        await until(lambda: received == [0, 4])
        assert "dropped its records 2 to 4" in caplog.text
        await asyncio.sleep(0.7)  # until the cursor is given up
        await peer.delete_stream(site.address)
        await site.publish(numbered(7, keys=1, start=10))
        for _ in range(8):
            gate.release()
        await until(lambda: 16 in received)
    assert received == [0, 4, *range(10, 17)]


@pytest.mark.parametrize(("suffix", "reports"), [("", 1), (".first.dlq", 0)])
async def test_events_that_all_expired_unread_are_reported_once(site, caplog, suffix, reports):
    site.address += suffix
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await bridge.publish_many(numbered(1))
        await until(lambda: received)
    await site.publish(numbered(5))
    async with jetstream(site) as peer:
        await peer.purge_stream(await peer.find_stream_name_by_subject(site.address))
    async with bridge:
        await until(lambda: caplog.text.count("dropped its records 2 to 6") == reports)
        await bridge.publish_many(numbered(1))
        await until(lambda: len(received) == 2)
    assert caplog.text.count("dropped") == reports


async def test_a_group_is_found_past_the_first_page_of_streams(site):
    async with jetstream(site) as peer:
        names = [f"0-{site.address}-{number}" for number in range(256)]
        for name in names:
            await peer.add_stream(name=name, storage="memory")
        await peer.add_stream(name=site.address, subjects=[f"{site.address}.first.dlq"])
        async with inspecting("flow-in", site.bridge().settings.incoming_channels()["flow-in"]) as inspector:
            assert [place.group for place in await inspector.groups(site.address)] == ["first"]
        for name in names:
            await peer.delete_stream(name)
