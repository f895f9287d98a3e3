"""A backup is one SQLite file with every value in its row, whichever store it is from or for."""

import logging
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa

from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_cloud.store import Store, objects, tables
from hushfleet_cloud.store.coordination import Lease
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.objects import Placed

Rows: TypeAlias = list[dict[str, Any]]
Mover: TypeAlias = Callable[[sa.Table, Rows], None]  # moves large values into or out of the rows

_ROWS_AT_ONCE = 16
_NOT_COPIED = ("alembic_version", "leases", "loose_objects", "object_store", "reserve")
_LEASE_S = 900

log = logging.getLogger(__name__)


def back_up(store: Store, out: Path) -> None:
    """Copy the store as of one moment. The cloud can keep running."""
    source = store.database
    if source.file and not source.file.exists():
        raise InputError(f"there is no database at {source}", "Check --data.")
    with source.explained(), objects.explained(), _keeping_objects(store) as renew:

        def fetch(table: sa.Table, rows: Rows) -> None:
            renew()
            column = tables.LARGE_VALUES[table.name]
            values = store.objects.read_all([Placed(row[column], row["object"]) for row in rows])
            for row, value in zip(rows, values, strict=True):
                if value is None:
                    log.warning("the object %s is lost, and the backup lacks it", row["object"])
                row.update({column: value or b"", "object": ""})

        with files.drafted(out) as draft, _copying(source, Database.in_file(draft)) as copy:
            copy.rows(fetch)


def restore(backup: Path, store: Store) -> None:
    """Fill an empty store. The backup is only read, so its disk can be mounted read-only."""
    if not backup.is_file():
        raise InputError(f"{backup} does not exist")
    bucket = store.objects.bucket

    def put(table: sa.Table, rows: Rows) -> None:
        if bucket:
            column = tables.LARGE_VALUES[table.name]
            large = [r for r in rows if objects.belongs_in_object(r[column], r.get("kind", ""))]
            values = [row[column] for row in large]
            for row in large:
                row.update({column: b"", "object": objects.new_name(table)})
            list(store.objects.threads.map(bucket.put, [row["object"] for row in large], values))

    source = Database.in_file(backup, read_only=True)
    with objects.explained(), _copying(source, store.database) as copy:
        if bucket and bucket.get(objects.MARKER):
            # Its objects would belong to no database, and so be out of an erasure's reach.
            raise InputError(f"{bucket} already holds data", "Empty it, or name a new prefix.")
        if bucket and sa.inspect(copy.writing).has_table(tables.object_store.name):
            bucket.put(objects.MARKER, marker := objects.new_marker())
            copy.writing.execute(tables.object_store.delete())
            copy.writing.execute(
                tables.object_store.insert().values(id=0, marker=marker, paired=True)
            )
        copy.rows(put)


@contextmanager
def _keeping_objects(store: Store) -> Iterator[Callable[[], object]]:
    """Have no object deleted during the block, as long as it keeps calling what this yields."""
    if not store.objects.bucket:
        store.objects.require_none()
        yield lambda: None
        return
    store.objects.check()
    holder = secrets.token_hex(8)

    def hold(seconds: float = _LEASE_S) -> bool:
        return store.coordination.take_lease(holder, seconds, Lease.BACKUP)

    if not hold():
        hint = f"One that was killed counts for {_LEASE_S // 60} minutes."
        raise InputError("another backup is under way", hint)
    try:
        yield hold
    finally:
        hold(0)


@dataclass(frozen=True)
class _Copy:
    source: Database
    tables: list[sa.Table]  # as the source has them, each after those that it refers to
    reading: sa.Connection
    writing: sa.Connection

    def rows(self, move: Mover) -> None:
        for table in self.tables:
            for rows in self._batches(table):
                if "object" in table.c:
                    move(table, rows)
                self.writing.execute(table.insert(), rows)

    def _batches(self, table: sa.Table) -> Iterator[Rows]:
        with self.source.explained():
            query = sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)
            for rows in self.reading.execute(query).partitions():
                yield [row._asdict() for row in rows]


@contextmanager
def _copying(source: Database, target: Database) -> Iterator[_Copy]:
    """Give an empty target the tables of the source's revision. It is migrated when it serves."""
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
            yield _Copy(source, found.sorted_tables, reading, writing)
            target.resume_record_ids(writing)
    target.engine.dispose()
