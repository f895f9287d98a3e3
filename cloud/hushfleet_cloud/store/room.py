"""Noticing that the database's disk is full, and keeping back the room that deleting needs.

Deleting writes too: to SQLite's log, or rows that say what is being erased. So a reserve is held
while there is room, and given up when there is none. Meanwhile the cloud takes no new records.
"""

import contextlib
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.schema import CreateTable

from hushfleet.support import files
from hushfleet.support.clock import Clock
from hushfleet_cloud.store.database import Database

T = TypeVar("T")

_RESERVE = sa.Table("reserve", sa.MetaData(), sa.Column("filler", sa.LargeBinary))
_TRIES = 5
# PostgreSQL's error codes
_DISK_FULL = "53100"
_DEADLOCK = "40P01"


class Room(ABC):
    is_short = False  # as of the last `review`

    @abstractmethod
    def review(self) -> None:
        """Set `is_short`, and take or give up the reserve to match."""

    @abstractmethod
    def release(self) -> None:
        """Give up the reserve."""

    @abstractmethod
    def reclaim(self) -> None:
        """After deleting, let new rows use the room that the old ones took."""

    def close(self) -> None:  # noqa: B027
        """Leave behind nothing that only a running cloud needs."""

    def sparing(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Delete a value that may be larger than the reserve, in as little room as possible."""
        return contextlib.nullcontext()

    def insisting(self, transaction: Callable[[], T]) -> T:
        """Run a step of deleting, again if it lacked room or collided with a writer."""
        for _ in range(_TRIES - 1):
            try:
                return transaction()
            except sa.exc.IntegrityError:  # a record has just arrived for a key that was unused
                continue
            except sa.exc.OperationalError as error:
                if _is_disk_full(error.orig):
                    self.release()
                elif getattr(error.orig, "sqlstate", None) != _DEADLOCK:
                    raise
        return transaction()


def room_of(database: Database, clock: Clock) -> Room:
    return _LocalDisk(database, database.file) if database.file else _ServersDisk(database, clock)


class _LocalDisk(Room):
    """SQLite's disk, whose free space can be read. The reserve is a file beside the database."""

    RESERVE_BYTES = 32 * 2**20

    def __init__(self, database: Database, file: Path) -> None:
        self._database = database
        self._reserve = file.with_name("reserve")
        self._is_tight = False  # whether the disk lacks room for the reserve

    def review(self) -> None:
        disk = shutil.disk_usage(self._reserve.parent)
        wanted = min(self.RESERVE_BYTES, disk.total // 16)
        held = self._reserve.stat().st_size if self._reserve.exists() else 0
        self._is_tight = disk.free + held < 2 * wanted
        if not self._is_tight:
            self.is_short = False
            if held < wanted:
                with self._reserve.open("ab") as file:
                    files.allocate(file, wanted)
            return
        self.release()
        # The database's file never shrinks, and new rows fill its free pages first.
        free_pages = sa.text("SELECT * FROM pragma_freelist_count, pragma_page_size")
        [(count, page_bytes)] = self._database.run(free_pages)
        self.is_short = min(count * page_bytes, disk.free + held) < wanted // 2

    def release(self) -> None:
        self._reserve.unlink(missing_ok=True)

    close = release

    @contextlib.contextmanager
    def sparing(self, connection: sa.Connection) -> Iterator[None]:
        """On a full disk, leave freed pages for new rows to overwrite. Zeros go through the log."""
        if self._is_tight:
            connection.exec_driver_sql("PRAGMA secure_delete = FAST")
        try:
            yield
        finally:
            connection.exec_driver_sql("PRAGMA secure_delete = ON")

    def reclaim(self) -> None:
        if self._is_tight:
            self._database.run_alone("PRAGMA wal_checkpoint(TRUNCATE)")


class _ServersDisk(Room):
    """PostgreSQL's disk, which shows that it is full only by failing. The reserve is a table."""

    RESERVE_BYTES = 4 * 2**20
    SHORT_FOR_S = 30  # after a write has lacked room. Then records may try again.
    RECOVERED_AFTER_S = 600

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._failed_at = -math.inf
        self._is_held = False
        sa.event.listen(database.engine, "handle_error", self._note)

    def review(self) -> None:
        since_failure = self._clock.monotonic() - self._failed_at
        self.is_short = since_failure < self.SHORT_FOR_S
        if since_failure > self.RECOVERED_AFTER_S and not self._is_held:
            if not sa.inspect(self._database.engine).has_table(_RESERVE.name):
                filler = os.urandom(self.RESERVE_BYTES)  # which cannot be compressed
                # Another replica may be making it at this moment.
                with contextlib.suppress(sa.exc.IntegrityError, sa.exc.ProgrammingError):
                    self._database.run(
                        CreateTable(_RESERVE), _RESERVE.insert().values(filler=filler)
                    )
            self._is_held = True

    def release(self) -> None:
        self._is_held = False
        self._database.run_alone("DROP TABLE IF EXISTS reserve")  # TRUNCATE would need room

    def reclaim(self) -> None:
        if self._clock.monotonic() - self._failed_at < self.RECOVERED_AFTER_S:
            with contextlib.suppress(sa.exc.OperationalError):  # autovacuum will come too
                self._database.run_alone("VACUUM records, results, tasks, keys, key_pieces")

    def _note(self, failure: sa.engine.ExceptionContext) -> None:
        if _is_disk_full(failure.original_exception):
            self._failed_at = self._clock.monotonic()
            self.is_short = True


def _is_disk_full(error: BaseException | None) -> bool:
    codes = getattr(error, "sqlstate", None), getattr(error, "sqlite_errorname", None)
    return _DISK_FULL in codes or "SQLITE_FULL" in codes
