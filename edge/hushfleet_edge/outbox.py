"""The device's durable state: its keys, its unsent records, and how far it has read."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hushfleet.errors import InputError
from hushfleet.formats import Document
from hushfleet_edge.sealing import NewKey, Sealed

D = TypeVar("D", bound=Document)

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    PRAGMA user_version = 1;
    CREATE TABLE IF NOT EXISTS documents (kind TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS keys (id BLOB PRIMARY KEY, note BLOB, evaluation BLOB);
    CREATE TABLE IF NOT EXISTS records (
        sequence INTEGER PRIMARY KEY, key_id BLOB, header BLOB, body BLOB
    );
"""


@dataclass(frozen=True)
class Queued:
    sequence: int
    key_id: bytes
    header: bytes
    body: bytes


class Outbox:
    """One SQLite file, so that a record and the progress that it stands for commit together."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / "outbox.sqlite", threading.Lock()
        self._path.touch(mode=0o600)
        self._database = sqlite3.connect(self._path, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_SCHEMA)

    def load(self, kind: type[D]) -> D | None:
        with self._transaction() as database:
            row = database.execute("SELECT data FROM documents WHERE kind = ?", [kind.KIND])
            return next((kind.from_bytes(data) for [data] in row), None)

    def add_key(self, key: NewKey) -> None:
        with self._transaction(key.period) as database:
            database.execute("DELETE FROM keys WHERE id NOT IN (SELECT key_id FROM records)")
            database.execute(
                "INSERT INTO keys VALUES (?, ?, ?)", (key.id, key.note, key.evaluation)
            )

    def key(self, key_id: bytes) -> tuple[bytes, bytes]:
        """A key's signed note and its evaluation keys."""
        with self._transaction() as database:
            query = "SELECT note, evaluation FROM keys WHERE id = ?"
            note, evaluation = database.execute(query, [key_id]).fetchone()
        return note, evaluation

    def add(self, record: Sealed, progress: Document) -> None:
        row = record.label.sequence, record.label.key_id, record.header, record.body
        with self._transaction(progress) as database:
            database.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)

    def oldest(self) -> Queued | None:
        with self._transaction() as database:
            row = database.execute("SELECT * FROM records ORDER BY sequence LIMIT 1").fetchone()
        return Queued(*row) if row else None

    def remove(self, record: Queued) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM records WHERE sequence = ?", [record.sequence])

    @contextmanager
    def _transaction(self, *saving: Document) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database as database:
                yield database
                rows = [(document.KIND, document.to_bytes()) for document in saving]
                database.executemany("REPLACE INTO documents VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            raise InputError(f"cannot use {self._path}: {error}") from None
