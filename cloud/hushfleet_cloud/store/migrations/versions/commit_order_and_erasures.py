"""Results in commit order, erasures, devices' protocols, and the index for ranges of time."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    # A cloud with the first tables let only devices of protocol 1 attach.
    protocol = sa.Column("protocol", sa.BigInteger(), nullable=False, server_default="1")
    op.add_column("devices", protocol)
    op.create_table(
        "erasures",
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("last_record", sa.BigInteger(), nullable=False),
        sa.Column("stored_until", sa.Double(), nullable=False),
        sa.Column("action", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("device"),
    )
    op.create_table(
        "result_clock",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.execute(
        "INSERT INTO result_clock SELECT 0, finished FROM results ORDER BY finished DESC LIMIT 1"
    )
    duration = sa.text("(end_time - start_time)")
    op.create_index("records_by_duration", "records", ["device", "kind", duration])
