"""A backup is a SQLite file, whichever database it came from or goes to."""

from pathlib import Path

import sqlalchemy as sa

from hushfleet import files
from hushfleet.errors import InputError
from hushfleet_cloud.store import tables
from hushfleet_cloud.store.database import Database

_ROWS_AT_ONCE = 16


def back_up(source: Database, out: Path) -> None:
    """One consistent moment, taken while the cloud runs."""
    if source.is_sqlite and not Path(str(source.url.database)).exists():
        raise InputError(f"there is no database at {source}", "Check --data.")
    with files.drafted(out) as draft:
        _copy(source, _file(draft))


def restore(backup: Path, target: Database) -> None:
    if not backup.is_file():
        raise InputError(f"{backup} does not exist")
    source = _file(backup)
    try:
        source.run(sa.text("SELECT version_num FROM alembic_version"))
    except sa.exc.DatabaseError:
        raise InputError(f"{backup} is not a backup of a Hushfleet cloud") from None
    _copy(source, target)


def _file(path: Path) -> Database:
    return Database(sa.URL.create("sqlite", database=str(path)))


def _copy(source: Database, target: Database) -> None:
    source.migrate()
    target.migrate()
    with source.engine.connect() as reading, target.engine.begin() as writing:
        snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        reading.exec_driver_sql("BEGIN" if source.is_sqlite else snapshot)
        for table in tables.metadata.sorted_tables:
            if table is tables.leases:
                continue
            if writing.scalar(sa.select(sa.exists().select_from(table))):
                raise InputError(f"{target} already holds data", "Restore into a new database.")
            rows = reading.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE))
            for some in rows.mappings().partitions():
                writing.execute(table.insert(), [dict(row) for row in some])
        if not target.is_sqlite:
            writing.exec_driver_sql("SELECT setval('records_id_seq', max(id)) FROM records")
    source.engine.dispose()
    target.engine.dispose()
