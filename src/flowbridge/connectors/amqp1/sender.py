"""Sends durable messages, and waits for the broker's outcomes together."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Self, cast
from uuid import uuid4

import cproton
import proton

from flowbridge.connectors.amqp1 import sections
from flowbridge.connectors.amqp1.connection import Connection, explain
from flowbridge.errors import BrokerError, BrokerFull, MessageRefused, describe
from flowbridge.wire import Message


class _Transfer(NamedTuple):
    raw: bytes
    key: bytes | None
    index_in_call: int
    outcomes: dict[int, Exception | None]


class Amqp1Sender:
    """It calls `cproton`, as wrapping a delivery in proton's classes costs more than sending it."""

    max_sends = 16

    def __init__(self, connection: Connection, link: Any, may_reorder: bool) -> None:
        self._connection = connection
        self._link = link
        self._may_reorder = may_reorder
        self._id_prefix, self._ids, self._tags = uuid4().hex, count(), count()
        self._unsettled: deque[tuple[Any, _Transfer]] = deque()
        self._next_of_key: dict[bytes, deque[_Transfer]] = {}
        connection.on_input = self._take_outcomes

    @classmethod
    async def open(cls, connection: Connection, address: str, *, may_reorder: bool = True) -> Self:
        """If the broker `may_reorder` what is unconfirmed, a key has one message under way at a time."""
        link = await connection.attach(await connection.begin(), address, sending=True)
        return cls(connection, link, may_reorder)

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        outcomes: dict[int, Exception | None] = {}
        limit = self._link.remote_max_message_size
        for index, message in enumerate(messages):
            try:
                raw = sections.write(message, f"{self._id_prefix}-{next(self._ids)}")
            except (ValueError, TypeError, KeyError, OverflowError, proton.ProtonException) as error:
                outcomes[index] = MessageRefused(f"AMQP cannot carry its headers: {describe(error)}")
                continue
            if 0 < limit < len(raw):
                outcomes[index] = MessageRefused(f"it is larger than the broker's limit of {limit} bytes")
            else:
                self._queue(_Transfer(raw, message.key if self._may_reorder else None, index, outcomes))
        try:
            await self._connection.until(lambda: len(outcomes) == len(messages))
        except BrokerError as error:
            outcomes = dict.fromkeys(range(len(messages)), error) | outcomes
        return {index: error for index, error in outcomes.items() if error}

    def _queue(self, transfer: _Transfer) -> None:
        if transfer.key in self._next_of_key:
            self._next_of_key[transfer.key].append(transfer)
            return
        if transfer.key is not None:
            self._next_of_key[transfer.key] = deque()
        self._transmit(transfer)

    def _transmit(self, transfer: _Transfer) -> None:
        link = self._link._impl
        self._unsettled.append((cproton.pn_delivery(link, str(next(self._tags))), transfer))
        cproton.pn_link_send(link, transfer.raw)
        cproton.pn_link_advance(link)

    def _take_outcomes(self) -> None:
        while self._unsettled and cproton.pn_delivery_settled(self._unsettled[0][0]):
            delivery, (_, key, index, outcomes) = self._unsettled.popleft()
            outcomes[index] = _error_of(delivery)
            cproton.pn_delivery_settle(delivery)
            if key is not None:
                if waiting := self._next_of_key[key]:
                    self._transmit(waiting.popleft())
                else:
                    del self._next_of_key[key]
        self._link.drained()  # a broker that is full asks for its credit back

    async def close(self) -> None:
        await self._connection.close()


def _error_of(delivery: Any) -> Exception | None:
    state = cproton.pn_delivery_remote_state(delivery)
    if state == cproton.PN_ACCEPTED:
        return None
    if state != cproton.PN_REJECTED:
        return BrokerError("the broker gave it back")
    reason = explain(cast(Any, proton.Delivery)(delivery).remote.condition)
    return (BrokerFull if "is full" in reason else MessageRefused)(f"the broker rejected it: {reason}")
