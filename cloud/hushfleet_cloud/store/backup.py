"""A backup is a SQLite file, whichever database it came from or goes to."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.database import Database

_ROWS_AT_ONCE = 16
_NOT_COPIED = ("alembic_version", "leases")


def back_up(store: Store, out: Path) -> None:
    """Copy the store as of one moment. The cloud can keep running."""
    source = store.database
    if source.is_missing():
        raise InputError(f"there is no database at {source}", "Check --data.")
    with files.drafted(out) as draft:
        _copy(source, Database(sa.URL.create("sqlite", database=str(draft)), durable=False))


def restore(backup: Path, store: Store) -> None:
    """Fill an empty store. The backup is only read, so its disk can be mounted read-only."""
    if not backup.is_file():
        raise InputError(f"{backup} does not exist")
    query = {"uri": "true", "mode": "ro"}
    url = sa.URL.create("sqlite", database=backup.resolve().as_uri(), query=query)
    _copy(Database(url, durable=False), store.database)


def _copy(source: Database, target: Database) -> None:
    """Copy the tables at the source's revision. The target is migrated when it next serves."""
    with source.snapshot() as reading:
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
            target.resume_record_ids(writing)
    target.engine.dispose()


def _rows(
    source: Database, reading: sa.Connection, table: sa.Table
) -> Iterator[list[dict[str, object]]]:
    with source.explained():
        query = sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        for rows in reading.execute(query).partitions():
            yield [row._asdict() for row in rows]
