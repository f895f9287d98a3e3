"""Devices, releases, keys, records and results."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("last_contact", sa.Double, nullable=False),
    )
    op.create_table(
        "releases",
        sa.Column("version", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("signed", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("version", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("checkpoint", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "keys",
        sa.Column("id", sa.LargeBinary, primary_key=True),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("certificate", sa.LargeBinary, nullable=False),
        sa.Column("note", sa.LargeBinary, nullable=False),
        sa.Column("evaluation", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "records",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("key_id", sa.LargeBinary, sa.ForeignKey("keys.id"), nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("release", sa.BigInteger, sa.ForeignKey("releases.version"), nullable=False),
        sa.Column("header", sa.LargeBinary, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("key_id", "sequence"),
        sa.Index("records_by_device", "device", "id"),
    )
    op.create_table(
        "results",
        sa.Column(
            "record",
            sa.BigInteger,
            sa.ForeignKey("records.id"),
            primary_key=True,
            autoincrement=False,
        ),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("failure", sa.Text),
        sa.Column("reply", sa.LargeBinary),
    )
