import asyncio
from contextlib import suppress

import pytest

from flowbridge import BrokerError, PublishError
from flowbridge.testing.contract import Site, collect, numbered, numbers, until
from tests.ledger import Trial, cut_connections
from tests.sandbox import PASSWORD


@pytest.fixture
async def trial(sandbox, tmp_path):
    async with Trial(sandbox, tmp_path) as trial:
        yield trial


@pytest.mark.parametrize("fault", ["kill_worker", "restart_broker", "cut"])
async def test_nothing_is_lost_or_out_of_order(trial, fault):
    await trial.strike(getattr(trial, fault), 4000)
    await trial.check()
    assert trial.confirmed == 4000


async def test_replicas_join_and_leave_by_sigterm_with_no_duplicates(trial):
    for change in (trial.leave, trial.join, trial.join, trial.leave, trial.leave):
        await trial.strike(change, 3000)
    assert await trial.check() == 0


async def test_while_the_broker_is_away_publishing_fails_at_its_deadline_and_health_says_so(sandbox):
    bridge = Site(sandbox.url).bridge(publish_timeout=1)
    received = collect(bridge)
    async with bridge:
        await asyncio.to_thread(sandbox.kill)
        await until(lambda: not bridge.health().incoming["flow-in"].connected)
        health = bridge.health()
        assert not health.ok
        assert not health.incoming["flow-in"].consuming
        assert not health.outgoing["flow-out"].connected
        with pytest.raises(PublishError, match="did not confirm it in 1 s"):
            await bridge.publish(numbered(1)[0])
        with pytest.raises(PublishError) as raised:
            await bridge.publish_many(numbered(20_000))
        assert [failure.position for failure in raised.value.failures] == list(range(20_000))
        assert bridge.health().outgoing["flow-out"].in_flight == 0

        await asyncio.to_thread(sandbox.up)
        await until(lambda: bridge.health().ok, timeout=90)
        for _ in range(60):  # a broker that has just started may need more than the deadline
            with suppress(PublishError):
                await bridge.publish(numbered(1, start=-1)[0])
                break
        else:
            pytest.fail("no publish was confirmed after the restart")
        await until(lambda: -1 in numbers(received))


async def test_the_bridge_stops_while_its_broker_is_away(sandbox):
    bridge = Site(sandbox.url).bridge(publish_timeout=1)
    collect(bridge)
    async with bridge:
        await asyncio.to_thread(sandbox.kill)
        publishing = asyncio.create_task(bridge.publish(numbered(1)[0]))
        await asyncio.sleep(0)
    with pytest.raises(PublishError):
        await publishing
    with pytest.raises(
        BrokerError, match=r"cannot connect to \w+://127.0.0.1:\d+.*Check that the broker is up"
    ):
        await bridge.start()


async def test_a_slow_handler_keeps_its_place_in_the_group(real_site):
    options = {} if real_site.url.startswith("amqp") else {"session_timeout": 6}
    url = real_site.url + ("" if options else "?heartbeat=1")
    bridge = Site(url, options).bridge(max_in_flight=2)
    calls = []

    @bridge.on()
    async def slow(event):
        calls.append(event.data)
        await asyncio.sleep(8 if event.data == 0 else 0)

    async with bridge:
        await bridge.publish_many(numbered(10, keys=1))
        await until(lambda: 9 in calls)
    assert calls == list(range(10))


async def test_what_a_new_address_confirmed_outlasts_a_crash_straight_after(sandbox):
    site = Site(sandbox.url)
    await site.publish(numbered(10))
    await sandbox.restart()
    bridge = site.bridge()
    received = collect(bridge)
    async with bridge:
        await until(lambda: len(received) == 10)


async def test_health_recovers_after_a_secret_was_missing_for_a_while(sandboxes, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text(PASSWORD)
    async with Site(sandboxes("amqp").url, {"password_file": secret}).bridge() as bridge:
        secret.unlink()
        cut_connections()
        await until(lambda: "cannot read the secret" in str(bridge.health().outgoing["flow-out"].error))
        secret.write_text(PASSWORD)
        await until(lambda: bridge.health().ok)
