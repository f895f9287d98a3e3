"""The database's tables. Any change needs a migration."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData()

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    Column("last_contact", Double, nullable=False),
)

releases = Table(
    "releases",
    metadata,
    Column("version", BigInteger, primary_key=True, autoincrement=False),
    Column("signed", LargeBinary, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("version", BigInteger, primary_key=True, autoincrement=False),
    Column("checkpoint", LargeBinary, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("device", Text, nullable=False),
    Column("certificate", LargeBinary, nullable=False),
    Column("note", LargeBinary, nullable=False),
    Column("evaluation", LargeBinary, nullable=False),
)

# Large values come last: SQLite reads through a row's earlier columns to reach a later one.
records = Table(
    "records",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("device", Text, nullable=False),
    Column("key_id", LargeBinary, ForeignKey("keys.id"), nullable=False),
    Column("sequence", BigInteger, nullable=False),
    Column("release", BigInteger, ForeignKey("releases.version"), nullable=False),
    Column("header", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    UniqueConstraint("key_id", "sequence"),
    Index("records_by_device", "device", "id"),
)

results = Table(
    "results",
    metadata,
    Column("record", BigInteger, ForeignKey("records.id"), primary_key=True, autoincrement=False),
    Column("seconds", Double, nullable=False),
    Column("failure", Text),
    Column("reply", LargeBinary),
)
