"""Attaches Temporal workflows: `Worker(..., plugins=[engine.plugin])`."""

from flowbridge.errors import needs_extra

with needs_extra("temporal"):
    from flowbridge.engines.temporal.engine import TemporalEngine
    from flowbridge.engines.temporal.run import emit, receive

__all__ = ["TemporalEngine", "emit", "receive"]
