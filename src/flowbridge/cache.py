"""A memo that a producer cannot grow."""

from collections.abc import Callable
from typing import TypeVar

V = TypeVar("V")

_MAX_ENTRIES = 4096
_MAX_KEY_LENGTH = 256


class BoundedCache(dict[str, V]):
    """Maps `cache[key]` to `compute(key)`. Unlike `lru_cache`, it also bounds the size of keys."""

    def __init__(self, compute: Callable[[str], V]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> V:
        value = self._compute(key)
        if len(key) <= _MAX_KEY_LENGTH:
            if len(self) >= _MAX_ENTRIES:
                self.clear()
            self[key] = value
        return value
