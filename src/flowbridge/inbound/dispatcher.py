"""What happens to one delivery: decode it, call its handlers, then acknowledge, retry or dead-letter."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Sequence
from contextvars import copy_context
from math import inf
from time import monotonic
from typing import Any

from flowbridge import wire
from flowbridge.backoff import backoff
from flowbridge.codecs import Codecs
from flowbridge.connectors import Delivery
from flowbridge.correlation import CAUSE
from flowbridge.errors import BrokerError, DoNotRetry, FlowbridgeError, InvalidEvent, RetryLater, describe
from flowbridge.event import Event
from flowbridge.event.attributes import quote
from flowbridge.inbound.dead_letters import DeadLetters
from flowbridge.inbound.handlers import Handlers, Subscription
from flowbridge.inbound.threads import Threads
from flowbridge.inbound.workers import Job, Worker, Workers
from flowbridge.settings import Incoming
from flowbridge.spi import Handler, Observer

_COMPLAINT_INTERVAL = 10.0

log = logging.getLogger("flowbridge")


class NoHandler(FlowbridgeError):
    """The reason on the dead letter of an event that no handler matches."""


class Dispatcher:
    def __init__(
        self,
        channel: str,
        settings: Incoming,
        handlers: Handlers,
        dead_letters: DeadLetters,
        instance_attribute: str,
        read: Callable[[Delivery], Event],
        codecs: Codecs,
        observer: Observer | None,
    ) -> None:
        self.workers = Workers(settings, self._attempt, handlers)
        self.handled = self.retried = self.dead_lettered = self.unmatched = 0
        self.dead_letter_error: str | None = None
        self._channel = channel
        self._settings = settings
        self._decode = read
        self._codecs = codecs
        self._observer = observer
        self._next_complaint = 0.0
        self._timeout = settings.handler_timeout
        self._handlers = handlers
        self._dead_letters = dead_letters
        self._instance_attribute = instance_attribute
        self._earlier_attempts: dict[int, int] = {}
        self._threads = Threads(settings.concurrency, f"flowbridge {channel}")

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        now, add = monotonic(), self.workers.lanes.add
        for delivery in deliveries:
            key, event = delivery.key or None, None
            if key is None:
                try:
                    event = self._decode(delivery)
                    key = wire.key_of(event, self._instance_attribute)
                except InvalidEvent:
                    pass  # its attempt will find the same
            add(key, Job(delivery, key, now, event))
        self.workers.hire()

    async def recall(self) -> None:
        # An event that is recalled between its attempts must still reach its last one.
        for job in self.workers.heads():
            if job.attempts > 1 or job.failures:
                event = self._decode(job.delivery)
                self._earlier_attempts[hash((event.source, event.id))] = job.attempts - (not job.failures)
        while len(self._earlier_attempts) > self._settings.max_in_flight:
            del self._earlier_attempts[next(iter(self._earlier_attempts))]
        await self.workers.recall()
        self.dead_letter_error = None

    async def _attempt(self, job: Job, worker: Worker) -> float | None:
        if job.dead_letter_attempts:
            return await self._dead_letter(job)
        job.attempts += 1
        try:
            event = job.event = job.event or self._decode(job.delivery)
        except InvalidEvent as error:
            job.error = error
            return await self._dead_letter(job)
        if job.failures or self._earlier_attempts:
            self._review(job, event)
        subscriptions = self._handlers.matching[event.get_type()]
        if not subscriptions:
            self._unmatched(job, event)
        for subscription in subscriptions:
            if subscription.active and subscription not in job.settled:
                await self._call(subscription, job, worker)
        if job.failures:
            return await self._retry_or_dead_letter(job, next(iter(job.failures.values())))
        if job.error is not None:
            return await self._dead_letter(job)
        self.handled += bool(subscriptions)
        job.delivery.acknowledge()
        return None

    def _review(self, job: Job, event: Event) -> None:
        """Takes account of the attempts before this one."""
        job.attempts += self._earlier_attempts.pop(hash((event.source, event.id)), 0)
        for subscription, failure in (job.failures or {}).items():
            if not subscription.active:  # nothing is left to retry, and the event was not handled
                job.error = job.error or failure
        job.failures = None

    async def _call(self, subscription: Subscription, job: Job, worker: Worker) -> None:
        if worker.abandoned:
            raise asyncio.CancelledError
        # Each call gets the event as it arrived, whatever an earlier one did to its data.
        event = job.event = job.event or self._decode(job.delivery)
        context = None
        worker.deadline = monotonic() + self._timeout
        try:
            if self._codecs.by_pattern and not subscription.is_forward:
                event = job.event = await self._codecs.decode(event)
            if subscription.data_type is not None:
                event = job.event = event.as_type(subscription.data_type)
            CAUSE.set(event)
            context = copy_context()
            if self._observer is None:
                await self._start(subscription, event, job)
            else:
                with self._observer.handling(self._channel, event, job.delivery):
                    await self._start(subscription, event, job)
        except (DoNotRetry, InvalidEvent) as error:
            job.error = error
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            job.failures = {**(job.failures or {}), subscription: self._failure(error, job, worker)}
            return
        finally:
            job.event = None
            worker.deadline, worker.overdue = inf, False
            worker.spent = worker.spent or (context is not None and _differs(context))
        job.settled += (subscription,)

    def _start(self, subscription: Subscription, event: Event, job: Job) -> Any:
        handler: Any = subscription.handler
        if subscription.is_forward:
            return handler(event, job.delivery.key)
        return handler(event) if subscription.is_async else self._in_thread(handler, event)

    def _unmatched(self, job: Job, event: Event) -> None:
        self.unmatched += 1
        if self._settings.unmatched == "dead-letter" and job.error is None:
            job.error = NoHandler(f"no handler on {self._channel!r} matches the type {quote(event.type)}")

    def _failure(self, error: BaseException, job: Job, worker: Worker) -> BaseException:
        cancelled = isinstance(error, asyncio.CancelledError) and worker.task.cancelling()
        if worker.abandoned or (cancelled and not worker.overdue):
            job.attempts -= 1  # the cancellation came from outside, and is not the event's fault
            raise asyncio.CancelledError
        if cancelled:
            worker.task.uncancel()
            return TimeoutError(f"the handler did not return in {self._timeout:g} s (handler_timeout)")
        return error

    async def _in_thread(self, handler: Handler, event: Event) -> None:
        result = await self._threads.call(handler, event)
        if inspect.isawaitable(result):  # from a lambda or a wrapper around a coroutine function
            await result

    async def _retry_or_dead_letter(self, job: Job, failure: BaseException) -> float | None:
        retry, failures = self._settings.retry, (job.failures or {}).values()
        job.waits_for = next((describe(each) for each in failures if isinstance(each, RetryLater)), None)
        if job.waits_for is not None:
            return self._postpone(job)
        if job.attempts >= retry.attempts:
            job.error = job.error or failure
            return await self._dead_letter(job)
        self.retried += 1
        log.warning(
            "attempt %d of %d at %s on %r failed with %s",
            job.attempts,
            retry.attempts,
            self._name(job.delivery),
            self._channel,
            type(failure).__name__,
        )
        return backoff(job.attempts, retry.delay, retry.max_delay)

    def _postpone(self, job: Job) -> float:
        job.attempts -= 1
        job.postponements += 1
        self.retried += 1
        if monotonic() > self._next_complaint:  # every event in the window may be waiting for the same thing
            self._next_complaint = monotonic() + _COMPLAINT_INTERVAL
            log.warning("events on %r wait: %s", self._channel, job.waits_for)
        return backoff(job.postponements, 0.1, 10)

    async def _dead_letter(self, job: Job) -> float | None:
        assert job.error is not None
        job.dead_letter_attempts += 1
        try:
            await self.dead_letter(job.delivery, job.error, job.attempts)
        except BrokerError as error:
            self.dead_letter_error = (
                f"cannot dead-letter {self._name(job.delivery)}, so it stays unacknowledged: {error}"
            )
            log.error("%s", self.dead_letter_error)
            return backoff(job.dead_letter_attempts, 0.5, 30)
        self.dead_letter_error = None
        return None

    async def dead_letter(self, delivery: Delivery, error: BaseException, attempts: int) -> None:
        await self._dead_letters.send(delivery, error, attempts)
        self.dead_lettered += 1
        name, address = self._name(delivery), self._settings.dead_letter
        log.error("%s on %r went to %r", name, self._channel, address, exc_info=error)
        delivery.acknowledge()

    def _name(self, delivery: Delivery) -> str:
        try:
            return repr(self._decode(delivery))
        except InvalidEvent:
            return "an invalid message"

    def close(self) -> None:
        self._threads.close()


def _differs(before: object) -> bool:
    """Whether a handler left context variables set, which the next event on this task must not see."""
    try:
        return copy_context() != before
    except Exception:  # they hold values that cannot be compared
        return True
