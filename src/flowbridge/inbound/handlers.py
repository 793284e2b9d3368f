"""Which handlers an event's type calls for."""

import inspect
import re
from collections.abc import Callable, Iterator
from fnmatch import translate
from itertools import count
from threading import Lock

from flowbridge.cache import BoundedCache
from flowbridge.event.annotations import data_type_of
from flowbridge.patterns import GLOB
from flowbridge.spi import Handler


class Subscription:
    """One handler's place on a channel."""

    def __init__(self, handler: Handler, type: str, number: int, owner: "Handlers", is_forward: bool) -> None:
        if not callable(handler):
            raise TypeError(f"a handler is a function that takes an event, not {handler!r}")
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(f"the handler {handler!r} is a generator, so calling it would handle nothing")
        self.handler = handler
        self.type = type
        self.number = number
        self.active = True
        self.is_async = any(map(inspect.iscoroutinefunction, (handler, handler.__class__.__call__)))
        self.is_forward = is_forward
        """It also gets the message's key, and the payload is not decoded for it."""
        self.data_type = data_type_of(handler)
        self._owner = owner

    def cancel(self) -> None:
        """Starts the handler no more. A call that is running finishes."""
        self._owner.remove(self)


class _Matching(BoundedCache[tuple[Subscription, ...]]):
    def __init__(self, match: Callable[[str], tuple[Subscription, ...]], lock: Lock) -> None:
        super().__init__(match)
        self._lock = lock

    def __missing__(self, key: str) -> tuple[Subscription, ...]:
        with self._lock:  # or it could store what a change has just outdated
            return super().__missing__(key)


class Handlers:
    """It may be changed from any thread, since plain handlers run in threads."""

    def __init__(self) -> None:
        self.count = 0
        self.on_change: Callable[[], object] | None = None
        """Called when the first handler comes, and when the last one goes."""
        self._lock = Lock()
        self.matching = _Matching(self._match, self._lock)
        self._by_type: dict[str, set[Subscription]] = {}
        self._globs: dict[str, re.Pattern[str]] = {}
        self._numbers = count()

    def add(self, handler: Handler, type: str | None, *, is_forward: bool = False) -> Subscription:
        if type is not None and not (isinstance(type, str) and type):
            raise TypeError(f"an event type is a string or a glob, not {type!r}; for all types, give none")
        subscription = Subscription(handler, type or "*", next(self._numbers), self, is_forward)
        with self._lock:
            if subscription.type not in self._globs and GLOB.search(subscription.type):
                self._globs[subscription.type] = re.compile(translate(subscription.type))
            self._by_type.setdefault(subscription.type, set()).add(subscription)
            self._changed(subscription.type, +1)
        return subscription

    def __iter__(self) -> Iterator[Subscription]:
        with self._lock:
            return iter(sorted(set().union(*self._by_type.values()), key=lambda each: each.number))

    def remove(self, subscription: Subscription) -> None:
        with self._lock:
            if subscription.active:
                subscription.active = False
                self._by_type[subscription.type].remove(subscription)
                if not self._by_type[subscription.type]:
                    del self._by_type[subscription.type]
                    self._globs.pop(subscription.type, None)
                self._changed(subscription.type, -1)

    def _changed(self, type: str, step: int) -> None:
        if GLOB.search(type):
            self.matching.clear()
        else:
            self.matching.pop(type, None)
        self.count += step
        if self.on_change and 0 in (self.count, self.count - step):
            self.on_change()

    def _match(self, type: str) -> tuple[Subscription, ...]:
        found = set(self._by_type.get(type, ()))
        for glob, pattern in self._globs.items():
            if pattern.match(type):
                found |= self._by_type[glob]
        return tuple(sorted(found, key=lambda subscription: subscription.number))
