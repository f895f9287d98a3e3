"""A backup is a SQLite file, whichever database it came from or goes to."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database

_ROWS_AT_ONCE = 16
_NOT_COPIED = ("alembic_version", "leases")


def back_up(source: Database, out: Path) -> None:
    """One consistent moment, taken while the cloud runs."""
    if source.is_sqlite and not Path(str(source.url.database)).exists():
        raise InputError(f"there is no database at {source}", "Check --data.")
    with files.drafted(out) as draft:
        _copy(source, Database(sa.URL.create("sqlite", database=str(draft)), durable=False))


def restore(backup: Path, target: Database) -> None:
    """The backup is only read, so it can be on a disk that is mounted read-only."""
    if not backup.is_file():
        raise InputError(f"{backup} does not exist")
    query = {"uri": "true", "mode": "ro"}
    url = sa.URL.create("sqlite", database=backup.resolve().as_uri(), query=query)
    _copy(Database(url, durable=False), target)


def _copy(source: Database, target: Database) -> None:
    """The target gets the tables as the source has them, and is migrated when it next serves."""
    snapshot = "BEGIN" if source.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    with source.explained(), source.engine.connect() as reading:
        reading.exec_driver_sql(snapshot)
        if not sa.inspect(reading).has_table("alembic_version"):
            raise InputError(f"{source} does not hold a Hushfleet cloud")
        revision = reading.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one()
        found = sa.MetaData()
        # Migrations make the target's indexes, so it is no matter that one cannot be reflected.
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
            found.reflect(reading, only=lambda name, _: name not in _NOT_COPIED)
        with target.migrating(to=revision) as writing:
            for table in found.sorted_tables:
                if writing.scalar(sa.select(sa.exists().select_from(table))):
                    raise InputError(f"{target} already holds data", "Restore into a new database.")
                for rows in _rows(source, reading, table):
                    writing.execute(table.insert(), rows)
            if not target.is_sqlite:
                writing.exec_driver_sql("SELECT setval('records_id_seq', max(id)) FROM records")
    target.engine.dispose()


def _rows(
    source: Database, reading: sa.Connection, table: sa.Table
) -> Iterator[list[dict[str, object]]]:
    with source.explained():
        query = sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        for rows in reading.execute(query).partitions():
            yield [row._asdict() for row in rows]
