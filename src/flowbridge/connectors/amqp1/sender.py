"""Sends durable messages, and waits for the broker's outcomes together."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, Self, cast
from uuid import uuid4

import cproton
import proton

from flowbridge.connectors.amqp1 import sections
from flowbridge.connectors.amqp1.connection import Connection, explain
from flowbridge.errors import BrokerError, BrokerFull, MessageRefused, describe
from flowbridge.wire import Message


class Amqp1Sender:
    """It calls `cproton`, as wrapping a delivery in proton's classes costs more than sending it."""

    max_sends = 16

    def __init__(self, connection: Connection, link: Any) -> None:
        self._connection = connection
        self._link = link
        self._id_prefix, self._numbers = uuid4().hex, count()
        self._unsettled: deque[tuple[Any, int, dict[int, Exception | None]]] = deque()
        connection.on_input = self._take_outcomes

    @classmethod
    async def open(cls, connection: Connection, address: str) -> Self:
        return cls(connection, await connection.attach(await connection.begin(), address, sending=True))

    async def send(self, messages: Sequence[Message]) -> Mapping[int, Exception]:
        outcomes: dict[int, Exception | None] = {}
        link, limit = self._link._impl, self._link.remote_max_message_size
        for index, message in enumerate(messages):
            tag = str(next(self._numbers))
            try:
                raw = sections.write(message, f"{self._id_prefix}-{tag}")
            except (ValueError, TypeError, KeyError, OverflowError, proton.ProtonException) as error:
                outcomes[index] = MessageRefused(f"AMQP cannot carry its headers: {describe(error)}")
                continue
            if 0 < limit < len(raw):
                outcomes[index] = MessageRefused(f"it is larger than the broker's limit of {limit} bytes")
                continue
            self._unsettled.append((cproton.pn_delivery(link, tag), index, outcomes))
            cproton.pn_link_send(link, raw)
            cproton.pn_link_advance(link)
        try:
            await self._connection.until(lambda: len(outcomes) == len(messages))
        except BrokerError as error:
            outcomes = dict.fromkeys(range(len(messages)), error) | outcomes
        return {index: error for index, error in outcomes.items() if error}

    def _take_outcomes(self) -> None:
        while self._unsettled and cproton.pn_delivery_settled(self._unsettled[0][0]):
            delivery, index, outcomes = self._unsettled.popleft()
            state = cproton.pn_delivery_remote_state(delivery)
            if state == cproton.PN_ACCEPTED:
                outcomes[index] = None
            elif state == cproton.PN_REJECTED:
                reason = explain(cast(Any, proton.Delivery)(delivery).remote.condition)
                refusal = BrokerFull if "is full" in reason else MessageRefused
                outcomes[index] = refusal(f"the broker rejected it: {reason}")
            else:
                outcomes[index] = BrokerError("the broker gave it back")
            cproton.pn_delivery_settle(delivery)
        self._link.drained()  # a broker that is full asks for its credit back

    async def close(self) -> None:
        await self._connection.close()
