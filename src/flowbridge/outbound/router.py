"""The content-based router."""

from dataclasses import dataclass

from flowbridge.event import Event
from flowbridge.settings import FLOW_LIFECYCLE_OUT, FLOW_OUT


@dataclass(frozen=True)
class Router:
    lifecycle_prefixes: tuple[str, ...]
    lifecycle: bool

    def channel_for(self, event: Event) -> str | None:
        """The channel's name, or None for a lifecycle event when those are switched off."""
        if not event.get_type().startswith(self.lifecycle_prefixes):
            return FLOW_OUT
        return FLOW_LIFECYCLE_OUT if self.lifecycle else None
