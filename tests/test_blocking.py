import asyncio
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowbridge import (
    Bridge,
    BrokerError,
    Event,
    FlowbridgeError,
    InvalidEvent,
    NotRunning,
    PublishError,
    SettingsError,
    workflow_context,
)
from flowbridge.testing import Harness
from flowbridge.testing.contract import assert_in_order_by_key, collect, numbered, numbers
from tests.process import wait_until


def test_threads_publish_and_handlers_receive_in_order(site):
    bridge, received = site.bridge(), []
    bridge.subscribe(received.append)
    events = numbered(400, keys=8)

    def publish(key):
        for event in events[key::8]:
            bridge.blocking.publish(event)

    with bridge.blocking as blocking, ThreadPoolExecutor(8) as threads:
        list(threads.map(publish, range(8)))
        wait_until(lambda: len(received) == 400)
        assert blocking.health().outgoing["flow-out"].published == 400
    assert numbers(received) == list(range(400))
    assert_in_order_by_key(received)
    assert not bridge.blocking.health().running


def test_two_blocking_bridges_share_a_memory_broker_and_correlation_follows_the_thread():
    sender, receiver = Bridge("memory://"), Bridge("memory://", address="flow-out", lifecycle=False)
    received = collect(receiver)
    with sender.blocking, receiver.blocking:
        with workflow_context("order-1"):
            sender.blocking.publish(numbered(1)[0])
        assert wait_until(lambda: received)[0].get_extension("flowinstanceid") == "order-1"


async def test_a_memory_broker_in_use_on_another_loop_is_refused():
    with Bridge("memory://").blocking, pytest.raises(SettingsError, match="another event loop"):
        await Bridge("memory://").start()


def test_an_iterable_is_read_on_the_callers_thread():
    bridge = Bridge(address="loop", lifecycle=False)
    received = collect(bridge)
    rows = sqlite3.connect(":memory:").execute("select 1 union select 2")
    with bridge.blocking as blocking:
        blocking.publish_many(Event(type="t", source="/s", data=number) for (number,) in rows)
        wait_until(lambda: numbers(received) == [1, 2])


def test_errors_reach_the_caller():
    bridge = Bridge()
    with pytest.raises(NotRunning, match=r"with bridge\.blocking"):
        bridge.blocking.publish(numbered(1)[0])
    with bridge.blocking as blocking:
        with pytest.raises(InvalidEvent):
            blocking.publish("text")
        with pytest.raises(PublishError) as raised:
            blocking.publish_many([*numbered(1), "text"])
    assert [failure.position for failure in raised.value.failures] == [1]


def test_a_failed_start_leaves_no_thread():
    before = threading.active_count()
    with pytest.raises(BrokerError):
        Bridge("amqp://127.0.0.1:1").blocking.start()
    wait_until(lambda: threading.active_count() <= before)


async def test_a_plain_handler_publishes_and_an_async_one_is_told_to_await():
    bridge = Bridge()
    reply = Event(type="reply", source="/s")
    bridge.subscribe(lambda event: bridge.blocking.publish(reply), "plain")

    @bridge.on("async")
    async def stalls(event):
        bridge.blocking.publish(reply)

    async with Harness(bridge) as harness:
        await harness.send(Event(type="plain", source="/s", id="1"), Event(type="async", source="/s"))
        assert [event.get_extension("causationid") for event in harness.published()] == ["1"]
        assert "await the bridge" in harness.dead_letters()[0].reason
        with pytest.raises(FlowbridgeError, match="already running"):
            await asyncio.to_thread(bridge.blocking.start)
        assert bridge.health().running


def test_a_handler_can_stop_a_run():
    bridge = Bridge(address="loop", lifecycle=False)
    bridge.subscribe(lambda event: bridge.blocking.stop())
    bridge.blocking.start()
    bridge.blocking.publish(numbered(1)[0])
    bridge.blocking.run()
    assert not bridge.health().running


PROGRAM = """
import os, sys, time
from flowbridge import Bridge, Event, NotRunning
bridge, event = Bridge(address="loop", lifecycle=False), Event(type="t", source="/s")
"""


def test_sigterm_lets_a_running_handler_finish():
    program = """
@bridge.on()
def slow(event):
    time.sleep(0.2)
    os.kill(os.getpid(), 15)
    time.sleep(0.2)
    print("finished")
bridge.blocking.start()
bridge.blocking.publish(event)
bridge.blocking.run()
"""
    assert subprocess.check_output([sys.executable, "-c", PROGRAM + program], timeout=30) == b"finished\n"


def test_a_forked_child_is_told_so_and_a_program_that_forgets_to_stop_still_ends():
    program = """
bridge.blocking.start()
if not os.fork():
    import signal; signal.alarm(15)
    try:
        bridge.blocking.publish(event)
    except NotRunning as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
"""
    assert b"forked" in subprocess.check_output([sys.executable, "-c", PROGRAM + program], timeout=30)
