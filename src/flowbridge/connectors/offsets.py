"""Works out what to commit for one log, such as a partition.

The committed offset is the first unfinished one. Later records may have finished already, so the commit's
metadata lists the unfinished offsets and the end of what was read, and the next owner skips the others.
"""

import json
import logging
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from itertools import accumulate, pairwise

from flowbridge.connectors.window import Window

_FORMAT = "flowbridge/1:"
MAX_METADATA = 4096  # the default of Kafka's offset.metadata.max.bytes


class Offsets(Window):
    def __init__(self, on_finish: Callable[[int], object], committed: int = -1, metadata: str = "") -> None:
        super().__init__(on_finish)
        self.next: int | None = None
        *owed, self._inherited_end = _unpack(committed, metadata)
        self._owed = set(owed)
        self._committed = committed

    def advance(self, first: int, last: int) -> Callable[[int], bool] | None:
        """Notes that records were read. If an earlier owner finished some, returns a test for those."""
        if self.next is None and first < self._committed:  # the log was cut back, so the list is void
            self._owed, self._inherited_end = set(), 0
        self.next = last + 1
        if first >= self._inherited_end:
            self._owed.clear()
            return None
        return lambda offset: offset < self._inherited_end and offset not in self._owed

    def checkpoint(self, max_metadata: int = MAX_METADATA) -> tuple[int, str] | None:
        """The offset to commit and its metadata, or None if nothing was read."""
        if self.next is None:
            return None
        unread = sorted(offset for offset in self._owed if offset >= self.next)
        marks = [*self.unfinished, *unread, max(self.next, self._inherited_end)]
        while marks[-1] - marks[0] >= len(marks):  # something after the first unfinished one is finished
            metadata = _pack(marks)
            if len(metadata) <= max_metadata:
                return marks[0], metadata
            del marks[(len(marks) + 1) // 2 :]  # an earlier end can only cause duplicates
        return marks[0], ""


def report_expired(name: str, committed: int, start: int) -> None:
    if committed < start:
        text = "%s dropped its records %d to %d before this group read them: check its retention"
        logging.getLogger("flowbridge").error(text, name, committed, start - 1)


def _pack(marks: list[int]) -> str:
    steps = [after - before for before, after in pairwise([0, *marks])]
    return _FORMAT + b64encode(zlib.compress(json.dumps(steps, separators=(",", ":")).encode())).decode()


def _unpack(committed: int, metadata: str) -> list[int]:
    if metadata.startswith(_FORMAT):
        try:
            marks = list(accumulate(json.loads(zlib.decompress(b64decode(metadata.removeprefix(_FORMAT))))))
        except (ValueError, TypeError, zlib.error):
            return [0]
        if marks[:1] == [committed]:  # else a tool has moved the offset since
            return marks
    return [0]
