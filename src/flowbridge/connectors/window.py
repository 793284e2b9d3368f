"""Keeps count of the messages that were received and are not finished."""

from collections.abc import Callable
from functools import cached_property
from uuid import uuid4


class Window:
    """Messages enter in the order of their positions, and finish in any order."""

    def __init__(self, on_finish: Callable[[int], object]) -> None:
        self.unfinished: dict[int, int] = {}  # position: size
        self.bytes = 0
        self._on_finish = on_finish

    @cached_property
    def name(self) -> str:
        return uuid4().hex

    def admit(self, position: int, size: int) -> None:
        self.unfinished[position] = size
        self.bytes += size

    def finish(self, position: int) -> None:
        size = self.unfinished.pop(position, None)
        if size is not None:
            self.bytes -= size
            self._on_finish(position)

    @property
    def oldest(self) -> int | None:
        """The first unfinished position. Everything before it is finished."""
        return next(iter(self.unfinished), None)
