"""Hands calls from threads to an event loop, with less work for each than `run_coroutine_threadsafe`."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")


class Handoff:
    """Calls that come together wake the loop once and start in one turn, so their events share a batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[tuple[Coroutine[Any, Any, Any], Context, Callable[[Any], None]]] = deque()
        self._is_awake = False

    def wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        ended: list[asyncio.Task[T]] = []
        running = Lock()
        running.acquire()

        def end(task: asyncio.Task[T]) -> None:
            ended.append(task)
            running.release()

        self._calls.append((call, copy_context(), end))
        if not self._is_awake:
            self._is_awake = True
            self._loop.call_soon_threadsafe(self._start_calls)
        running.acquire()
        return ended[0].result()

    def _start_calls(self) -> None:
        self._is_awake = False  # first, so that a call that comes now is not left waiting
        while self._calls:
            call, context, end = self._calls.popleft()
            self._loop.create_task(call, context=context).add_done_callback(end)
