"""Gets messages to one address: in order, in batches, through outages, within a deadline."""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping
from math import inf
from time import monotonic
from typing import cast

from msgspec import Struct

from flowbridge.backoff import backoff
from flowbridge.connectors import Sender
from flowbridge.connectors.link import Link
from flowbridge.connectors.protocol import NotSentYet
from flowbridge.errors import BrokerError, FlowbridgeError, MessageRefused, describe
from flowbridge.health import OutgoingHealth
from flowbridge.settings import MIB
from flowbridge.tasks import cancel, start_later
from flowbridge.wire import Message

MAX_MESSAGES = 2000
MAX_BYTES = 4 * MIB
"""No more is handed to the sender while this much is unconfirmed. Callers wait their turn."""

_MIN_STALL = 10.0

Failures = dict[int, Exception]

log = logging.getLogger("flowbridge")


class Request(Struct):
    number: int
    messages: list[Message]
    size: int
    since: float
    answer: asyncio.Future[Failures]
    failures: Failures
    indexes: range | list[int]
    """Where each of `messages`, which are the unconfirmed ones, stood at first."""


class Outlet:
    def __init__(
        self, link: Link, address: str, timeout: float, *, dead_letters_of: str | None = None
    ) -> None:
        self._link = link
        self._address = address
        self._timeout = timeout
        self._tick = min(timeout / 10, 0.25)
        self._dead_letters_of = dead_letters_of
        self._loop = asyncio.get_running_loop()
        self._sender: Sender | None = None
        self._reopening: asyncio.Task[None] | None = None
        self._unanswered: deque[Request] = deque()
        self._waiting: deque[Request] = deque()
        self._to_resend: list[Request] = []
        self._sends: dict[asyncio.Task[None], float] = {}  # and when each began
        self._sending_messages = self._sending_bytes = 0
        self._requests = self._published = self._failures_in_a_row = 0
        self._send_is_starting = self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._last_turn = -inf
        self._error: str | None = None

    async def open(self) -> None:
        if self._sender is None and self._reopening is None:
            self._sender = await self._new_sender()

    async def _new_sender(self) -> Sender:
        opening = self._link.connector.sender(self._address, dead_letters_of=self._dead_letters_of)
        return await self._link.attempt(f"send to {self._address!r} on", opening)

    def send(self, messages: list[Message], size: int) -> asyncio.Future[Failures]:
        """Queues the messages at once. The answer holds, by index, the errors of those not confirmed."""
        self._requests += 1
        answer = self._loop.create_future()
        request = Request(self._requests, messages, size, monotonic(), answer, {}, range(len(messages)))
        if self._closed:
            _give_up(request, BrokerError("the bridge has stopped"))
            return answer
        self._unanswered.append(request)
        self._waiting.append(request)
        if self._timer is None:
            self._timer = self._loop.call_later(self._tick, self._keep_deadlines)
        self._advance()
        return answer

    def _advance(self) -> None:
        if self._send_is_starting or self._closed or self._reopening:
            return
        if self._sender is None or self._to_resend:
            if not self._sends:
                self._reopening = start_later(self._reopen())
        elif self._has_more_to_send() and len(self._sends) < self._sender.max_sends:
            # It takes its batch when it starts, after this turn of the loop, so concurrent callers share one.
            self._send_is_starting = True
            self._sends[start_later(self._send(self._sender))] = inf

    def _has_more_to_send(self) -> bool:
        has_room = self._sending_messages < MAX_MESSAGES and self._sending_bytes < MAX_BYTES
        return has_room and bool(self._waiting) and not self._to_resend

    def _next_batch(self) -> list[Request]:
        batch = []
        while self._has_more_to_send():
            request = self._waiting.popleft()
            if not request.answer.done():  # else it timed out, or its caller was cancelled
                batch.append(request)
                self._sending_messages += len(request.messages)
                self._sending_bytes += request.size
        return batch

    async def _send(self, sender: Sender) -> None:
        task = cast("asyncio.Task[None]", asyncio.current_task())
        self._sends[task] = monotonic()
        self._send_is_starting = False
        batch = self._next_batch()
        messages = [message for request in batch for message in request.messages]
        errors: Mapping[int, Exception]
        try:
            errors = await sender.send(messages) if messages else {}
        except Exception as error:
            errors = dict.fromkeys(range(len(messages)), error)
        except asyncio.CancelledError:
            if self._closed:
                raise
            errors = dict.fromkeys(range(len(messages)), BrokerError("the broker stopped answering"))
        del self._sends[task]
        self._sending_messages -= len(messages)
        self._published += len(messages) - len(errors)
        if len(errors) < len(messages):
            self._failures_in_a_row = 0
            self._error = self._error if self._to_resend else None
        start, unconfirmed = 0, []
        for request in batch:
            self._sending_bytes -= request.size
            count = len(request.messages)
            if errors and self._keep_unconfirmed(request, errors, start):
                unconfirmed.append(request)
            elif not request.answer.done():
                request.answer.set_result(request.failures)
            start += count
        if unconfirmed and all(isinstance(each, NotSentYet | MessageRefused) for each in errors.values()):
            self._waiting.extendleft(reversed(unconfirmed))
            self._last_turn = monotonic()  # the broker is answering, so the deadlines start over
        else:
            self._to_resend += unconfirmed
        self._forget_answered()
        self._advance()

    def _keep_unconfirmed(self, request: Request, errors: Mapping[int, Exception], start: int) -> bool:
        messages, indexes = [], []
        for at, (index, message) in enumerate(zip(request.indexes, request.messages, strict=True), start):
            error = errors.get(at)
            if isinstance(error, MessageRefused):
                request.failures.setdefault(index, error)
            elif error is not None:
                self._error = self._error if isinstance(error, NotSentYet) else describe(error)
                messages.append(message)
                indexes.append(index)
        request.size = request.size * len(messages) // len(request.messages)
        request.messages, request.indexes = messages, indexes
        return bool(messages)

    async def _reopen(self) -> None:
        self._waiting.extendleft(sorted(self._to_resend, key=lambda request: -request.number))
        self._to_resend.clear()
        broken, self._sender = self._sender, None
        if broken is not None:
            log.warning("sending to %r failed, and will be tried again: %s", self._address, self._error)
            await self._link.release(f"the sender to {self._address!r}", broken.close())
        while self._sender is None:
            if self._failures_in_a_row:
                await asyncio.sleep(backoff(self._failures_in_a_row))
            self._failures_in_a_row += 1
            try:
                self._sender = await self._new_sender()
            except FlowbridgeError as error:
                self._error = str(error)
        self._reopening = None
        self._advance()
        if not self._sends:
            self._error = None

    def _keep_deadlines(self) -> None:
        """One timer serves every request and send."""
        now = monotonic()
        self._forget_answered()
        while self._unanswered and now - max(self._unanswered[0].since, self._last_turn) >= self._timeout:
            text = f"the broker did not confirm it in {self._timeout:g} s"
            cause = self._error or self._link.error
            _give_up(self._unanswered[0], BrokerError(f"{text} ({cause})" if cause else text))
            self._forget_answered()
        for send, began in self._sends.items():
            if now - began > max(self._timeout / 2, _MIN_STALL):
                send.cancel()  # a sender that hangs is replaced while there is time for another
        busy = self._unanswered or self._sends
        self._timer = self._loop.call_later(self._tick, self._keep_deadlines) if busy else None

    def _forget_answered(self) -> None:
        for requests in (self._unanswered, self._waiting):
            while requests and requests[0].answer.done():
                requests.popleft()

    def health(self) -> OutgoingHealth:
        unanswered = [request for request in list(self._unanswered) if not request.answer.done()]
        return OutgoingHealth(
            connected=self._link.error is None and not self._closed,
            in_flight=sum(len(request.messages) for request in unanswered),
            oldest_unfinished=monotonic() - unanswered[0].since if unanswered else None,
            published=self._published,
            error=self._link.error or self._error,
        )

    async def close(self) -> None:
        """Waits for what was queued, each request to its own deadline."""
        try:
            while answers := [request.answer for request in self._unanswered if not request.answer.done()]:
                await asyncio.wait(answers)
        finally:
            self._closed = True
            if self._timer:
                self._timer.cancel()
            await cancel(self._reopening, *self._sends)
            if self._sender is not None:
                await self._link.release(f"the sender to {self._address!r}", self._sender.close())


def _give_up(request: Request, error: Exception) -> None:
    request.answer.set_result(request.failures | dict.fromkeys(request.indexes, error))
