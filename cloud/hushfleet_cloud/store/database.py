"""SQLite or PostgreSQL, behind one way of running statements."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from hushfleet.support import files
from hushfleet.support.errors import InputError, StorageError, UpgradeNeeded

Row: TypeAlias = sa.Row[*tuple[Any, ...]]
_MIGRATION_LOCK = 0x48555348
# Without these, a database host that vanishes holds every thread for a quarter of an hour.
_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}

# A commit must be on disk before its record is acknowledged, whatever the defaults are.
_DURABLE_SQLITE = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA journal_size_limit = 67108864",  # the log grows during a backup, and should not stay so
    "PRAGMA foreign_keys = ON",
    "PRAGMA secure_delete = ON",
)
_DURABLE_POSTGRESQL = (
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'",
)


def url_of(location: Path | str) -> sa.URL:
    """Return the URL of a location, which is a folder for SQLite or a postgresql:// URL."""
    if "://" not in str(location):
        return sa.URL.create("sqlite", database=str(Path(location, "cloud.sqlite")))
    if not str(location).startswith(("postgresql://", "postgres://")):
        raise InputError("a database URL must start with postgresql://")
    try:
        url = sa.make_url(str(location))
    except (ValueError, sa.exc.ArgumentError):
        raise InputError("the database URL is not postgresql://USER@HOST:PORT/NAME") from None
    return url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query})


class Database:
    """A pool of connections. All that differs between the kinds of database is in this class."""

    def __init__(self, url: sa.URL, *, durable: bool = True) -> None:
        self.url = url
        self._is_sqlite = url.get_backend_name() == "sqlite"
        options = {"connect_args": {"timeout": 60}} if self._is_sqlite else {"pool_pre_ping": True}
        self.engine = sa.create_engine(url, hide_parameters=True, **options)
        if durable:
            sa.event.listen(self.engine, "connect", self._make_durable)

    def _make_durable(self, connection: Any, _: object) -> None:
        for statement in _DURABLE_SQLITE if self._is_sqlite else _DURABLE_POSTGRESQL:
            connection.execute(statement)
        connection.commit()

    @contextmanager
    def migrating(self, to: str = "head") -> Iterator[sa.Connection]:
        """Open a transaction that first brings the tables up to a revision. One runs at a time."""
        lock = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        with self.explained():
            if self._is_sqlite:
                files.make_folder(Path(str(self.url.database)).parent)
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if self._is_sqlite else lock)
                self._upgrade(connection, to)
                yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a connection that sees the database as of one moment, while others write."""
        repeatable = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        with self.explained(), self.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN" if self._is_sqlite else repeatable)
            yield connection

    def is_missing(self) -> bool:
        """Return whether this is a file that does not exist, and that connecting would make."""
        return self._is_sqlite and not Path(str(self.url.database)).exists()

    def limit_idle_time(self, connection: sa.Connection, seconds: int) -> None:
        """Have the server end this transaction, and free its locks, if the client freezes."""
        if not self._is_sqlite:
            setting = "idle_in_transaction_session_timeout"
            connection.exec_driver_sql(f"SET LOCAL {setting} = '{seconds}s'")

    def resume_record_ids(self, connection: sa.Connection) -> None:
        """Make new records' ids follow those that were copied in."""
        if not self._is_sqlite:
            connection.exec_driver_sql("SELECT setval('records_id_seq', max(id)) FROM records")

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a failure of the database into a StorageError, for a command to show.

        Calls from devices and workers do not use this. An `Error` would be taken for a fault in
        their record, where any other exception makes them try again.
        """
        try:
            yield
        except (OSError, sa.exc.DatabaseError) as error:
            raise StorageError(f"cannot use {self}: {getattr(error, 'orig', error)}") from None

    def _upgrade(self, connection: sa.Connection, revision: str) -> None:
        import alembic.command
        import alembic.config
        import alembic.util

        config = alembic.config.Config(attributes={"connection": connection})
        config.set_main_option("script_location", "hushfleet_cloud.store:migrations")
        try:
            alembic.command.upgrade(config, revision)
        except alembic.util.CommandError:
            raise UpgradeNeeded(f"the tables for {self} come from a newer Hushfleet") from None

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """Return an insert that can say what to do on a conflict."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def run(self, *statements: sa.Executable) -> Sequence[Row]:
        """Run in one transaction, and return the last statement's rows."""
        with self.engine.begin() as connection:
            *_, last = map(connection.execute, statements)
            return last.all() if last.returns_rows else []

    def first(self, query: sa.Executable) -> Row | None:
        return next(iter(self.run(query)), None)

    def value(self, query: sa.Executable) -> Any:
        """Return the first column of the first row, or None."""
        row = self.first(query)
        return None if row is None else row[0]

    def __str__(self) -> str:
        return str(self.url.database if self._is_sqlite else self.url.set(query={}))
