"""Subscriptions that nobody reads, because by default Pulsar deletes what no subscription waits for.

A client cannot ask whether a topic has a group. So each sender makes the hold, and each group removes it.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from time import time
from typing import Any

from flowbridge.connectors.pulsar.client import Client, answer
from flowbridge.errors import BrokerError

UNCLAIMED = "flowbridge-unclaimed"
DEAD_LETTERS = "flowbridge-dead-letters"

_RACE_SECONDS = 5.0
_TRIM_INTERVAL = 3600.0
_REMOVE_INTERVAL = 60.0

log = logging.getLogger("flowbridge")


async def place(client: Client, address: str, hold: str) -> None:
    try:
        try:
            consumer = await asyncio.wait_for(client.consumer(address, hold), _RACE_SECONDS)
        except TimeoutError:  # a group may just be removing it
            consumer = await client.consumer(address, hold)
    except BrokerError as error:
        raise BrokerError(f"cannot make the subscription {hold!r}, which keeps events: {error}") from None
    await answer(consumer.close_async)


async def keep_trimming(client: Client, address: str) -> None:
    def trim(hold: Any, done: Any) -> None:
        hold.seek_async(int(max(time() - client.options.hold_days * 86_400, 0) * 1000), done)

    await _regularly(client, address, trim, _TRIM_INTERVAL)


async def keep_removing(client: Client, address: str) -> None:
    """Only for a member of a group, whose own subscription keeps the events."""
    await _regularly(client, address, lambda hold, done: hold.unsubscribe_async(done), _REMOVE_INTERVAL)


async def _regularly(client: Client, address: str, act: Callable[[Any, Any], None], interval: float) -> None:
    """Soon after the start, then at each interval. Two turns that meet may fail, which drops nothing."""
    pause = interval / 20
    while client.options.hold_days:
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause = interval
        try:
            hold = await client.consumer(address, UNCLAIMED)
            await answer(act, hold)
            await answer(hold.close_async)
        except BrokerError as error:
            log.warning("cannot reach the subscription %r of %r: %s", UNCLAIMED, address, error)
