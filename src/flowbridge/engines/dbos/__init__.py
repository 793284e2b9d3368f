"""Attaches DBOS workflows, both `def` and `async def`."""

from flowbridge.errors import needs_extra

with needs_extra("dbos"):
    from flowbridge.engines.dbos.engine import DBOSEngine
    from flowbridge.engines.dbos.run import emit, emit_async, receive, receive_async

__all__ = ["DBOSEngine", "emit", "emit_async", "receive", "receive_async"]
