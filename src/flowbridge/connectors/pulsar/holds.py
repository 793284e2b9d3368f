"""Subscriptions that nobody reads, because by default Pulsar deletes what no subscription waits for.

A client cannot ask whether a topic has a group. So each sender makes the hold, and each group removes it.
"""

import asyncio
import logging
from collections.abc import Callable
from time import time
from typing import Any

from flowbridge.connectors.pulsar.client import Client, answer
from flowbridge.errors import BrokerError

UNCLAIMED = "flowbridge-unclaimed"
DEAD_LETTERS = "flowbridge-dead-letters"

_FIRST_AFTER = 5.0
_INTERVAL = 600.0

log = logging.getLogger("flowbridge")


async def place(client: Client, address: str, hold: str) -> None:
    try:
        consumer = await client.consumer(address, hold)
    except BrokerError as error:
        raise BrokerError(f"the subscription {hold!r}, which keeps unread events, failed: {error}") from None
    await answer(consumer.close_async)


async def keep_trimming(client: Client, address: str) -> None:
    seconds = client.options.hold_days * 86_400
    await _regularly(client, address, lambda hold, done: hold.seek_async(_milliseconds_ago(seconds), done))


async def keep_removing(client: Client, address: str) -> None:
    """Only for a member of a group, whose own subscription keeps the events."""
    await _regularly(client, address, lambda hold, done: hold.unsubscribe_async(done))


async def _regularly(client: Client, address: str, act: Callable[[Any, Any], None]) -> None:
    """A turn that fails, as when two meet, only leaves events held until the next."""
    await asyncio.sleep(_FIRST_AFTER)
    while client.options.hold_days:
        try:
            hold = await client.consumer(address, UNCLAIMED)
            await answer(act, hold)
            await answer(hold.close_async)
        except BrokerError as error:
            log.warning("cannot tend the subscription %r of %r: %s", UNCLAIMED, address, error)
        await asyncio.sleep(_INTERVAL)


def _milliseconds_ago(seconds: float) -> int:
    return int(max(time() - seconds, 0) * 1000)
