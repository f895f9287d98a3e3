"""A table of answers or events in the reader's own database, for Grafana or pandas to query."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from hushfleet.support import files
from hushfleet.support.errors import InputError, StorageError
from hushfleet_reader.reader import Reader

CURSORS = "hushfleet_cursors"
_NAME = re.compile(r"[a-z_][a-z0-9_]{0,49}")
_ROWS_AT_ONCE = 10_000
_TIME = sa.DateTime(timezone=True)
# Names that SQL reserves, and that every query would have to quote.
_RENAMED = {"window": "window_number", "by": "answered_by"}
_ANSWERS: dict[str, Any] = {
    "device": sa.Text,
    "time": _TIME,
    "window_number": sa.BigInteger,
    "release": sa.BigInteger,
    "answered_by": sa.Text,
    "checked": sa.Boolean,
    "answer": sa.Text,
    "confidence": sa.Double,
    "value": sa.Double,
    "anomaly": sa.Double,
    "alert": sa.Boolean,
    "quality": sa.Text,
    "channels": sa.Text,
}
_EVENTS: dict[str, Any] = {
    "device": sa.Text,
    "time": _TIME,
    "id": sa.Text,
    "kind": sa.Text,
    "state": sa.Text,
    "channels": sa.Text,
    "window_number": sa.BigInteger,
}
_KEY_COLUMNS = 3  # the first of each table


class SqlTable:
    """Holds a row for each window, or for each event, in PostgreSQL or in a SQLite file.

    Each batch of rows is committed with the cursor that follows it, so a restart goes on from
    there. A row that comes again replaces itself.
    """

    def __init__(self, location: Path | str, name: str | None = None, *, events: bool = False):
        name = name or ("events" if events else "answers")
        if not _NAME.fullmatch(name) or name == CURSORS:
            raise InputError(
                f"{name!r} cannot name a table", "Use up to 50 small letters, digits and _."
            )
        self._events = events
        self._url = _url_of(location)
        self._engine = sa.create_engine(self._url, hide_parameters=True, pool_pre_ping=True)
        self._is_sqlite = self._url.get_backend_name() == "sqlite"
        self._metadata = sa.MetaData()
        self._table = self._declare(name, _EVENTS if events else _ANSWERS, keys=_KEY_COLUMNS)
        self._cursors = self._declare(
            CURSORS, {"table_name": sa.Text, "selection": sa.Text, "cursor": sa.Double}, keys=2
        )

    def fill(
        self, reader: Reader, devices: Sequence[str] = (), start: datetime | None = None
    ) -> Iterator[int]:
        """Add what is new since the last run, and then at each look. Yield each count of rows."""
        chosen = [reader.cloud_model, reader.fleet_id, reader.name, sorted(devices), start]
        selection = json.dumps(chosen, default=str)
        place = {"table_name": self._table.name, "selection": selection}
        try:
            with self._transaction() as connection:
                self._prepare(connection)
                self._refuse_other_models(connection, reader.cloud_model)
                cursor = connection.scalar(sa.select(self._cursors.c.cursor).filter_by(**place))
            for frame in reader.follow(devices, start, events=self._events, after=cursor):
                if len(frame) or reader.cursor != cursor:
                    cursor = reader.cursor
                    with self._transaction() as connection:
                        self._add(connection, frame)
                        connection.execute(self._upsert(self._cursors), place | {"cursor": cursor})
                yield len(frame)
        finally:
            self._engine.dispose()

    def __str__(self) -> str:
        database = self._url.database if self._is_sqlite else self._url.set(query={})
        return f"table {self._table.name} of {database}".replace("+psycopg", "")

    def _declare(self, name: str, columns: dict[str, Any], *, keys: int) -> sa.Table:
        primary_key = sa.PrimaryKeyConstraint(*list(columns)[:keys])
        return sa.Table(
            name, self._metadata, *map(sa.Column, columns, columns.values()), primary_key
        )

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if self._is_sqlite and not (path := Path(str(self._url.database))).exists():
            files.write(path, b"")  # so that only its owner can read it
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise StorageError(f"cannot write {self}: {str(error.orig).strip()}") from None

    def _prepare(self, connection: sa.Connection) -> None:
        """Make the tables. One that is new or was emptied is filled from the beginning."""
        if self._is_sqlite:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # others may read meanwhile
        self._metadata.create_all(connection)
        found = {column["name"] for column in sa.inspect(connection).get_columns(self._table.name)}
        if lacking := set(self._table.c.keys()) - found:
            raise InputError(
                f"{self} is not one that Hushfleet made: it has no column {min(lacking)}",
                "Choose another with --table.",
            )
        if not connection.scalar(sa.select(sa.exists().select_from(self._table))):
            connection.execute(self._cursors.delete().filter_by(table_name=self._table.name))

    def _refuse_other_models(self, connection: sa.Connection, cloud_model: str | None) -> None:
        """A window has one row, so answers to another question would replace those in the table."""
        earlier = sa.select(self._cursors.c.selection).filter_by(table_name=self._table.name)
        if any(json.loads(each)[0] != cloud_model for each in connection.scalars(earlier)):
            raise InputError(f"{self} holds another model's answers", "Name another with --table.")

    def _add(self, connection: sa.Connection, frame: pl.DataFrame) -> None:
        if frame.is_empty():  # and so it may lack columns
            return
        rows = frame.rename(_RENAMED, strict=False).with_columns(pl.col("channels").list.join(", "))
        if not self._events:
            is_class = pl.col("confidence").is_not_null()
            rows = rows.with_columns(
                answer=pl.when(is_class).then(pl.col("answer").cast(pl.String)),
                value=pl.when(~is_class).then(pl.col("answer").cast(pl.Float64, strict=False)),
            )
        upsert = self._upsert(self._table)
        for part in rows.select(self._table.c.keys()).iter_slices(_ROWS_AT_ONCE):
            connection.execute(upsert, part.to_dicts())

    def _upsert(self, table: sa.Table) -> sa.Executable:
        """Return an insert whose rows replace older ones. A device's never replaces the cloud's."""
        insert = sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)
        new = insert.excluded
        may_replace = None
        if "answered_by" in table.c:
            may_replace = (table.c.answered_by == "device") | (
                (new.answered_by == "cloud") & (new.release >= table.c.release)
            )
        return insert.on_conflict_do_update(
            index_elements=table.primary_key,
            set_={column.name: new[column.name] for column in table.c if not column.primary_key},
            where=may_replace,
        )


def _url_of(location: Path | str) -> sa.URL:
    text = str(location)
    if "://" not in text:
        return sa.URL.create("sqlite", database=text, query={"timeout": "60"})
    with contextlib.suppress(ValueError, sa.exc.ArgumentError):
        if (url := sa.make_url(text)).drivername in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
    raise InputError("a database is a SQLite file's path, or postgresql://USER@HOST:PORT/NAME")
