"""SQLite or PostgreSQL, behind one way of running statements."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from hushfleet.errors import InputError

Row: TypeAlias = sa.Row[*tuple[Any, ...]]
_MIGRATION_LOCK = 0x48555348


def url_of(location: Path | str) -> sa.URL:
    """A location is a folder for SQLite, or a postgresql:// URL."""
    if "://" not in str(location):
        return sa.URL.create("sqlite", database=str(Path(location, "cloud.sqlite")))
    if not str(location).startswith(("postgresql://", "postgres://")):
        raise InputError("a database URL must start with postgresql://")
    try:
        return sa.make_url(str(location)).set(drivername="postgresql+psycopg")
    except (ValueError, sa.exc.ArgumentError):
        raise InputError("the database URL is not postgresql://USER@HOST:PORT/NAME") from None


class Database:
    def __init__(self, url: sa.URL) -> None:
        self.url, self.is_sqlite = url, url.get_backend_name() == "sqlite"
        options = {"connect_args": {"timeout": 60}} if self.is_sqlite else {"pool_pre_ping": True}
        self.engine = sa.create_engine(url, hide_parameters=True, **options)
        if self.is_sqlite:
            sa.event.listen(self.engine, "connect", _make_durable)

    def migrate(self) -> None:
        import alembic.command
        import alembic.config
        import alembic.util

        config = alembic.config.Config()
        config.set_main_option("script_location", "hushfleet_cloud.store:migrations")
        try:
            if self.is_sqlite:
                Path(str(self.url.database)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.engine.begin() as connection:
                # One replica at a time, and all of a migration or none.
                lock = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
                connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else lock)
                config.attributes["connection"] = connection
                alembic.command.upgrade(config, "head")
        except (OSError, sa.exc.DatabaseError, alembic.util.CommandError) as error:
            raise InputError(f"cannot use {self}: {getattr(error, 'orig', error)}") from None

    def insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that can say what to do on a conflict."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def run(self, *statements: sa.Executable) -> Sequence[Row]:
        """Run in one transaction, and return the last statement's rows."""
        with self.engine.begin() as connection:
            *_, last = map(connection.execute, statements)
            return last.all() if last.returns_rows else []

    def value(self, query: sa.Executable) -> Any:
        """The first column of the first row, or None."""
        return next((row[0] for row in self.run(query)), None)

    def __str__(self) -> str:
        return str(self.url.database if self.is_sqlite else self.url.set(query={}))


def _make_durable(connection: Any, _: object) -> None:
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON"
    )
