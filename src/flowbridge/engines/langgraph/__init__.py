"""Attaches LangGraph graphs. An instance is a thread of the graph's checkpointer."""

from flowbridge.errors import needs_extra

with needs_extra("langgraph"):
    from flowbridge.engines.langgraph.engine import LangGraphEngine
    from flowbridge.engines.langgraph.run import aemit, emit, receive

__all__ = ["LangGraphEngine", "aemit", "emit", "receive"]
