"""Finds which of many patterns a value matches, without trying each."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase, translate

from flowbridge.cache import BoundedCache

GLOB = re.compile(r"[*?\[]")


def matches(value: str, patterns: Iterable[str]) -> bool:
    """For patterns that change from call to call. One with brackets also stands for itself."""
    return any(value == pattern or fnmatchcase(value, pattern) for pattern in patterns)


def masks(groups: Iterable[Iterable[str]]) -> BoundedCache[int]:
    """Maps a value to a number whose bit n is set if a string or glob of group n matches it."""
    exact, prefixes, globs = (defaultdict[str, int](int) for _ in range(3))
    for number, patterns in enumerate(groups):
        for pattern in patterns:
            if not GLOB.search(pattern):
                exact[pattern] |= 1 << number
            elif pattern.endswith("*") and not GLOB.search(pattern[:-1]):
                prefixes[pattern[:-1]] |= 1 << number
            else:
                globs[pattern] |= 1 << number
    lengths = {len(prefix) for prefix in prefixes}
    others = [(re.compile(translate(glob)).match, bits) for glob, bits in globs.items()]

    def mask_of(value: str) -> int:
        mask = exact.get(value, 0)
        for length in lengths:
            mask |= prefixes.get(value[:length], 0)
        for match, bits in others:
            if match(value):
                mask |= bits
        return mask

    return BoundedCache(mask_of)
