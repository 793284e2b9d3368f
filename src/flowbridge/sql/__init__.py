"""An outbox and inboxes in your own database, for engines and services that keep their own state."""

from flowbridge.errors import needs_extra

with needs_extra("sql"):
    from flowbridge.sql.inbox import Inbox
    from flowbridge.sql.store import Store
    from flowbridge.sql.tables import metadata

__all__ = ["Inbox", "Store", "metadata"]
