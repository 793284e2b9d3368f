"""Order within a key, and none between keys."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lanes(Generic[T]):
    """Each key has at most one item that is ready or taken. The rest wait behind it."""

    def __init__(self) -> None:
        self.ready: deque[T] = deque()
        self._behind: dict[Hashable, deque[T] | None] = {}

    def add(self, key: Hashable, item: T) -> None:
        if key is None:
            self.ready.append(item)
        elif key not in self._behind:
            self._behind[key] = None  # most keys never need a queue
            self.ready.append(item)
        elif (queue := self._behind[key]) is None:
            self._behind[key] = deque((item,))
        else:
            queue.append(item)

    def release(self, key: Hashable) -> None:
        """The taken item is done. Its successor joins the back, so a hot key cannot crowd others out."""
        if key is not None:
            if queue := self._behind[key]:
                self.ready.append(queue.popleft())
            else:
                del self._behind[key]

    def clear(self, still_taken: Iterable[Hashable]) -> None:
        self.ready.clear()
        self._behind = dict.fromkeys(key for key in still_taken if key is not None)

    @property
    def behind(self) -> int:
        return sum(len(queue) for queue in list(self._behind.values()) if queue)
