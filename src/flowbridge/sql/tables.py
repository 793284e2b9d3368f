"""The tables. They are a stored format: a change needs a new `VERSION` and a migration."""

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    select,
)

from flowbridge.errors import FlowbridgeError
from flowbridge.sql.dialects import insert_unless_present, lock_until_commit

VERSION = 1

metadata = MetaData()
_SERIAL = BigInteger().with_variant(Integer, "sqlite")

version = Table(
    "flowbridge_version",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),
)

leases = Table(
    "flowbridge_leases",
    metadata,
    Column("service", Text, primary_key=True),
    Column("holder", String(32), nullable=False),
    Column("expires", Double, nullable=False),
)

outbox = Table(
    "flowbridge_outbox",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("service", Text, nullable=False),
    Column("channel", Text, nullable=False),
    Column("event", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("not_before", Double, nullable=False),
    Column("error", Text),
    Index("flowbridge_outbox_by_service", "service", "id"),
    sqlite_autoincrement=True,  # or a slow relay would delete a new row that got an old row's id
)

inbox = Table(
    "flowbridge_inbox",
    metadata,
    Column("digest", String(32), primary_key=True),
    Column("expires", Double, nullable=False, index=True),
)

kept = Table(
    "flowbridge_kept",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("mailbox", String(32), nullable=False),
    Column("type", Text, nullable=False),
    Column("event", Text, nullable=False),
    Index("flowbridge_kept_by_mailbox", "mailbox", "id"),
    sqlite_autoincrement=True,
)


def create(connection: Connection) -> None:
    lock_until_commit(connection, "flowbridge tables")  # replicas start together
    metadata.create_all(connection)
    connection.execute(insert_unless_present(connection, version), {"id": 1, "version": VERSION})
    found = connection.scalar(select(version.c.version))
    if found != VERSION:
        raise FlowbridgeError(
            f"the flowbridge tables have version {found}; this release knows {VERSION}: upgrade it"
        )
