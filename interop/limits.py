"""Where a peer departs from the event that was sent. The tests expect exactly this."""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatch

from interop.cases import ORDER

ABSENT = object()


@dataclass(frozen=True)
class Limit:
    pairs: str
    """A glob."""
    mode: str
    cases: list[str]
    changes: dict = field(default_factory=dict)
    refusal: str | None = None
    """Words from the peer's error, if it gives up."""

    def applied_to(self, meaning):
        return {name: value for name, value in (meaning | self.changes).items() if value is not ABSENT}


_NONE = Limit("*", "", [])
_EXTENSIONS = dict.fromkeys(["tenant", "urgent", "attempt", "greeting", "baggage"], ABSENT)

READING = [
    Limit("quarkus/*", "structured", ["extensions", "non-ascii", "long-attributes"], _EXTENSIONS),
    Limit("quarkus/*", "structured", ["bytes"], {"data": None}),
    Limit("quarkus/amqp*", "binary", ["no-data"], {"data": b""}),
    Limit("quarkus/amqp*", "binary", ["no-data-with-media-type"], {"data": b"", "datacontenttype": ABSENT}),
    Limit("java-sdk/*", "binary", ["no-data", "no-data-with-media-type"], refusal="gave null"),
    Limit("java-sdk/*", "structured", ["vendor-json"], refusal="content type is not a json"),
    Limit("go-sdk/*", "structured", ["vendor-json"], refusal="expected a string"),
]

WRITING = [
    Limit("quarkus/*", "structured", ["serialised-json"], {"data": '{"order":42}'}),
    Limit("quarkus/*", "structured", ["array", "number", "bytes"], refusal="Unable to"),
    Limit("quarkus/*", "structured", ["no-data"], {"data": b"null"}),
    Limit("go-sdk/*", "structured", ["vendor-json"], {"data": json.dumps(ORDER, separators=(",", ":"))}),
]


def limit_in(limits, pair, mode, case):
    matching = (each for each in limits if fnmatch(pair.name, each.pairs) and each.mode == mode)
    return next((each for each in matching if case in each.cases), _NONE)
