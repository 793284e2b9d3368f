"""Hears the signals that ask a process to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def on_signals(callback: Callable[[], object]) -> Iterator[None]:
    previous = {}
    with suppress(ValueError):  # only the main thread gets signals
        for number in (signal.SIGTERM, signal.SIGINT):
            previous[number] = signal.signal(number, lambda *_: callback())
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
