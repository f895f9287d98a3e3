"""Large values in an object store, and keys that come in pieces."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    for table in ("keys", "records", "results"):
        op.add_column(table, sa.Column("object", sa.Text(), nullable=False, server_default=""))
    op.add_column("keys", sa.Column("whole", sa.Boolean(), nullable=False, server_default="1"))
    op.create_table(
        "key_pieces",
        sa.Column("key_id", sa.LargeBinary(), sa.ForeignKey("keys.id"), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("end", sa.BigInteger(), nullable=False),
        sa.Column("stored", sa.Double(), nullable=False),
        sa.Column("object", sa.Text(), nullable=False),
        sa.Column("piece", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("key_id", "start"),
    )
    op.create_table(
        "loose_objects",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("doomed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "object_store",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("marker", sa.LargeBinary(), nullable=False),
        sa.Column("paired", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
