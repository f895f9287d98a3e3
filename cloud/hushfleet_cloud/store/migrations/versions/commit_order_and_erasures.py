"""Results in commit order, failure codes, erasures, protocols, and an index for time ranges."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

# A cloud with the first tables stored a sentence for each failure.
_CODES = {
    "the cloud has no key for it until the owner runs `renew`": "no_key",
    "it was set aside, having stopped its worker each time": "set_aside",
}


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
    _code_failures()


def _code_failures() -> None:
    """Replace each failure's sentence by a code, and keep any other sentence as its detail."""
    detail = sa.Column("failure_detail", sa.Text(), nullable=False, server_default="")
    op.add_column("results", detail)
    results = sa.table("results", sa.column("failure", sa.Text), sa.column(detail.name, sa.Text))
    sentence = results.c.failure
    coded = results.update().values(
        failure=sa.case(_CODES, value=sentence, else_="unusable"),
        failure_detail=sa.case((sentence.in_(_CODES), ""), else_=sentence),
    )
    op.execute(coded.where(sentence > ""))
