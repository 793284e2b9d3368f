"""Calls plain handlers in threads, without waking a thread and the loop for each call."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

_Outcome = asyncio.Future[tuple[Any, BaseException | None]]


class Threads:
    def __init__(self, limit: int, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(limit, name)
        self._waiting: deque[tuple[Context, Callable[[Any], Any], Any, _Outcome]] = deque()
        self._finished: deque[tuple[_Outcome, Any, BaseException | None]] = deque()
        self._hired = self._reporting = False

    async def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """It outlasts a cancellation, as a thread does: nothing of its key may run beside it."""
        outcome: _Outcome = self._loop.create_future()
        self._waiting.append((copy_context(), function, argument, outcome))
        self._hire()
        while not outcome.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(outcome)
        result, error = outcome.result()
        if error is not None:
            raise error
        return result

    def _hire(self) -> None:
        """Starts one more thread. It starts the next, so only calls that block add any."""
        if not self._hired:
            self._hired = True
            try:
                self._pool.submit(self._work)
            except RuntimeError as error:  # the program is ending, or can start no thread
                self._work(error)

    def _work(self, refusal: Exception | None = None) -> None:
        self._hired = False
        while True:
            try:
                context, function, argument, outcome = self._waiting.popleft()
            except IndexError:
                return
            if refusal is not None:
                self._finish(outcome, None, refusal)
                continue
            if self._waiting:
                self._hire()
            try:
                self._finish(outcome, context.run(function, argument), None)
            except BaseException as error:
                self._finish(outcome, None, error)

    def _finish(self, outcome: _Outcome, result: Any, error: BaseException | None) -> None:
        self._finished.append((outcome, result, error))
        if not self._reporting:
            self._reporting = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report)

    def _report(self) -> None:
        self._reporting = False
        while self._finished:
            outcome, result, error = self._finished.popleft()
            outcome.set_result((result, error))

    def close(self) -> None:
        self._pool.shutdown(wait=False)
