"""Runs jobs concurrently, one at a time for each key, without a task or a timer for each job."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from math import inf
from time import monotonic

from msgspec import Struct

from flowbridge.connectors import Delivery
from flowbridge.event import Event
from flowbridge.inbound.handlers import Handlers, Subscription
from flowbridge.inbound.lanes import Lanes
from flowbridge.settings import Incoming
from flowbridge.tasks import start_later

_TURN = 0.01  # how long handlers that never wait may keep the loop from heartbeats and commits
_CANCEL_GRACE = 1.0

log = logging.getLogger("flowbridge")


class Job(Struct, eq=False):
    """One delivery, through all its attempts."""

    delivery: Delivery
    key: bytes | None
    received: float
    event: Event | None = None
    """What a handler is working on, or what the first one will get."""
    attempts: int = 0
    settled: tuple[Subscription, ...] = ()
    """The handlers that are not to be called again."""
    failures: dict[Subscription, BaseException] | None = None
    """What went wrong in the latest attempt, and may be retried."""
    error: BaseException | None = None
    """Why it goes to the dead letters, once no handler is left to retry."""
    dead_letter_attempts: int = 0
    waits_for: str | None = None
    """What a handler that raised `RetryLater` said."""
    postponements: int = 0


class Worker:
    __slots__ = ("abandoned", "deadline", "job", "overdue", "spent", "task")

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.job: Job | None = None
        self.deadline = inf
        self.overdue = False
        """It was cancelled because its deadline passed."""
        self.abandoned = False
        """It was cancelled because its job was recalled."""
        self.spent = False
        """A handler left a trace in its task, so it takes no more jobs."""


Attempt = Callable[[Job, Worker], Awaitable[float | None]]
"""Works on a job. Returns None when it is done, or the seconds until the next attempt."""


class Workers:
    def __init__(self, settings: Incoming, attempt: Attempt, handlers: Handlers) -> None:
        self.lanes: Lanes[Job] = Lanes()
        self._attempt = attempt
        self._handlers = handlers
        self._concurrency = settings.concurrency
        self._stop_timeout = settings.stop_timeout
        self._check_interval = min(1.0, settings.handler_timeout / 10)
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._workers: set[Worker] = set()
        self._delayed: dict[Job, asyncio.TimerHandle] = {}
        self._hired = self._checking = False
        self._recalls = 0
        self._turn_ends = 0.0
        self.recalled: asyncio.Future[None] = self._loop.create_future()
        """Done when the next recall is."""

    def hire(self) -> None:
        """Starts one more worker if there is work. It starts the next, so only waiting handlers add any."""
        if self._hired or self._recalls or len(self._workers) >= self._concurrency:
            return
        if self.lanes.ready and self._handlers.count:
            self._hired = True
            worker = Worker()
            self._workers.add(worker)
            worker.task = start_later(self._work(worker), self._context.copy())
            if not self._checking:
                self._check_deadlines()

    async def _work(self, worker: Worker) -> None:
        self._hired = False
        lanes, ready = self.lanes, self.lanes.ready
        while ready and not (self._recalls or worker.spent) and self._handlers.count:
            if monotonic() > self._turn_ends and not self._begin_turn():
                break
            job = worker.job = ready.popleft()
            if ready and not self._hired:
                self.hire()
            try:
                delay = await self._attempt(job, worker)
            except asyncio.CancelledError:
                delay, worker.spent = 0, True
            except Exception:
                log.exception("an event could not be processed, and will be tried again")
                delay = 1
            worker.job = None
            if delay is None or worker.abandoned:
                lanes.release(job.key)
            else:  # it keeps its lane, but not its worker
                self._delayed[job] = self._loop.call_later(delay, self._resume, job)
        self._workers.discard(worker)
        if ready:
            self._loop.call_soon(self.hire)

    def _begin_turn(self) -> bool:
        """False if the workers have had their time in this turn of the loop."""
        if self._turn_ends:
            return False
        self._turn_ends = monotonic() + _TURN
        self._loop.call_soon(self._end_turn)
        return True

    def _end_turn(self) -> None:
        self._turn_ends = 0.0

    def _resume(self, job: Job) -> None:
        del self._delayed[job]
        self.lanes.ready.append(job)
        self.hire()

    def _check_deadlines(self) -> None:
        now = monotonic()
        for worker in self._workers:
            if worker.deadline < now:
                worker.deadline, worker.overdue, worker.spent = inf, True, True
                worker.task.cancel()
        self._checking = bool(self._workers)
        if self._checking:
            self._loop.call_later(self._check_interval, self._check_deadlines)

    async def recall(self) -> None:
        """Lets running jobs end, to a deadline, and forgets the others."""
        self._recalls += 1
        try:
            tasks = [worker.task for worker in self._workers if not worker.abandoned]
            if tasks:
                _, late = await asyncio.wait(tasks, timeout=self._stop_timeout)
                if late:
                    log.warning(
                        "cancelling %d handlers at stop_timeout; their events will come again", len(late)
                    )
                    self._abandon()
                    await asyncio.wait(late, timeout=_CANCEL_GRACE)
        finally:
            self._abandon()
            for timer in self._delayed.values():
                timer.cancel()
            self._delayed.clear()
            # A thread cannot be cancelled, so its key stays taken until it returns.
            self.lanes.clear(still_taken=[job.key for job in self._running()])
            self._recalls -= 1
            self.recalled.set_result(None)
            self.recalled = self._loop.create_future()

    def _abandon(self) -> None:
        for worker in self._workers:
            if worker.job is not None and not worker.abandoned:
                worker.abandoned = worker.spent = True
                worker.task.cancel()

    def _running(self) -> list[Job]:
        jobs = [worker.job for worker in list(self._workers)]  # copied, as a metrics thread may ask
        return [job for job in jobs if job is not None]

    def handling(self, event: Event | None) -> Job | None:
        return next((job for job in self._running() if event is not None and job.event is event), None)

    def heads(self) -> list[Job]:
        """Every job that does not wait behind another."""
        return [*self._running(), *self._delayed, *self.lanes.ready]

    def unfinished(self) -> tuple[int, float | None]:
        """How many jobs there are, and the age of the oldest."""
        heads = self.heads()
        age = monotonic() - min(job.received for job in heads) if heads else None
        return len(heads) + self.lanes.behind, age
