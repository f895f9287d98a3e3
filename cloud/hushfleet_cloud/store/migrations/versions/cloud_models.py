"""Named cloud models, what each release has cost, and the owner's vouchers for replies."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    number, binary = sa.BigInteger(), sa.LargeBinary()
    # SQLite would keep '' as text, whatever the column's type.
    no_bytes = sa.text("x''" if op.get_bind().dialect.name == "sqlite" else "''")
    op.add_column("results", _column("digest", binary, server_default=no_bytes))
    op.add_column("tasks", _column("batch", binary, server_default=no_bytes))
    op.drop_index("tasks_in_order", "tasks")
    op.create_index("tasks_in_order", "tasks", ["rescoring", "batch", "record"])
    op.create_index("tasks_by_release", "tasks", ["release", "rescoring"])
    op.create_table(
        "cloud_models",
        _column("version", number, autoincrement=False),
        _column("name", sa.Text()),
        sa.PrimaryKeyConstraint("version"),
    )
    op.create_table(
        "assignments",
        _column("release", number),
        _column("model", number),
        sa.PrimaryKeyConstraint("release", "model"),
    )
    op.create_table(
        "work",
        _column("release", number, autoincrement=False),
        _column("answered", number),
        _column("failed", number),
        _column("seconds", sa.Double()),
        _column("reply_bytes", number),
        sa.PrimaryKeyConstraint("release"),
    )
    op.create_table(
        "vouchers",
        _column("key_id", binary),
        _column("release", number),
        _column("until", sa.Double()),
        _column("part", number),
        _column("signed", binary),
        sa.ForeignKeyConstraint(["key_id"], ["keys.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key_id", "release", "until", "part"),
    )
    op.create_index("vouchers_by_release", "vouchers", ["release", "until"])


def _column(name: str, kind: sa.types.TypeEngine[Any], **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)
