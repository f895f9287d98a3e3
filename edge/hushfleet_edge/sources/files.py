"""Files, replayed or followed. After a restart, both carry on from their cursors."""

import contextlib
import hashlib
import itertools
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from hushfleet.data.stream import LineParser, Rows, read_rows
from hushfleet.data.tables import TEXT_SUFFIXES
from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.sources import (
    PATIENCE_S,
    ColumnSelection,
    Cursor,
    Origin,
    Piece,
    Source,
    now_us,
)
from hushfleet_edge.sources.feed import Feed

Cursors = Sequence[Mapping[str, Cursor]]  # each consumer's, by file

_START_BYTES = 4096
_CHUNK_BYTES, _REPLAY_BYTES = 2**14, 2**16

log = logging.getLogger(__name__)


class FileOrigin(Origin):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(str(path.absolute()))
        self.start = os.pread(file.fileno(), _START_BYTES, 0)
        self.lines = deque([(0, 0)], maxlen=4096)  # some rows, and the bytes where they begin

    def cursor(self, row: int) -> Cursor:
        known, offset = next((line for line in reversed(self.lines) if line[0] <= row), (0, 0))
        return Cursor(len(self.start), _digest(self.start), row, offset, known)

    def _holds(self, cursor: Cursor) -> bool:
        return _digest(self.start[: cursor.length]) == cursor.digest

    def place(self, consumers: Cursors) -> Cursor:
        """Where the consumer that is furthest behind needs to go on."""
        self.resumed = [c for each in consumers if (c := each.get(self.name)) and self._holds(c)]
        if self.resumed and len(self.resumed) == len(consumers):
            return min(self.resumed, key=lambda cursor: cursor.row)
        return self.cursor(0)


class Replay(Source):
    """Finished files of any format. One that cannot be read is an error, since it can be mended."""

    def __init__(self, paths: Sequence[Path], cursors: Cursors) -> None:
        self._paths, self._cursors = deque(paths), cursors
        self._origin: FileOrigin | None = None  # of the first path, once it is begun
        self._row = 0
        self._pieces: Iterator[Piece] = iter(())
        self.ended = False

    def check(self, selection: ColumnSelection) -> None:
        if self._origin:
            next(_pieces(self._paths[0], selection), None)

    def select(self, selection: ColumnSelection) -> None:
        self._pieces = self._read(selection)

    def read(self) -> Piece | None:
        piece = next(self._pieces, None)
        self.ended = not self._paths
        return piece

    def _read(self, selection: ColumnSelection) -> Iterator[Piece]:
        while self._paths:
            path = self._paths[0]
            if not self._origin:
                try:
                    with path.open("rb") as file:
                        self._origin = FileOrigin(path, file)
                except OSError as error:
                    raise InputError(f"cannot read {path}: {error.strerror}") from None
                self._row = self._origin.place(self._cursors).row
            for row, rows in _pieces(path, selection):
                whole = Piece(self._origin, row, selection.channels, rows, now_us())
                if len(rows) and (piece := whole.since(self._row)):
                    self._row = row + len(rows)
                    yield piece
            self._paths.popleft()
            self._origin = None


class Follow(Source):
    """A text file that grows, and may be rotated, emptied or not there yet."""

    def __init__(self, path: Path, cursors: Cursors, counts: Counter[str], *, once: bool) -> None:
        self._path, self._cursors, self._counts, self._once = path, cursors, counts, once
        self._open: tuple[BinaryIO, FileOrigin, Feed] | None = None
        self._first_row = 0
        self.ended = False

    def check(self, selection: ColumnSelection) -> None:
        if self._open:
            self._open[2].check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._selection = selection
        if self._open:
            self._open[2].select(selection)

    def read(self) -> Piece | None:
        try:
            return self._read()
        except OSError as error:
            fault = InputError(f"cannot read {self._path}: {error.strerror}")
        except InputError as error:
            fault = InputError(f"cannot read {self._path}: {error.fault}", error.hint)
            self._close()
        if self._once:
            raise fault
        warn(fault)
        time.sleep(PATIENCE_S if self._open else 1)
        return None

    def _read(self) -> Piece | None:
        file, origin, feed = self._open or self._begin()
        if os.pread(file.fileno(), len(origin.start), 0) != origin.start:
            return self._start_again()
        if not (data := file.read(_CHUNK_BYTES)):
            self.ended, now = self._once, os.stat(self._path)  # noqa: PTH116
            moved = not os.path.samestat(now, os.fstat(file.fileno()))
            # A writer may go on with the old file until it has begun the new one.
            if (moved and now.st_size) or (not moved and now.st_size < file.tell()):
                return self._start_again()
            time.sleep(PATIENCE_S)
            return None
        if len(origin.start) < _START_BYTES:
            origin.start = os.pread(file.fileno(), _START_BYTES, 0)
        piece = feed.take(data, now_us())
        if feed.found and feed.unread < _CHUNK_BYTES and file.tell() > origin.lines[-1][1] + 4096:
            origin.lines.append((feed.row, file.tell() - feed.unread))
        return piece and piece.since(self._first_row)

    def _begin(self) -> tuple[BinaryIO, FileOrigin, Feed]:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(self._path.open("rb", buffering=0))
            origin = FileOrigin(self._path, file)
            feed, cursor = Feed(origin, self._selection, self._counts), origin.place(self._cursors)
            if cursor.offset > os.fstat(file.fileno()).st_size:
                cursor = origin.place(())
            if cursor.offset:  # the header, and then straight to the place
                while not feed.found and (data := file.read(256)):
                    feed.take(data, 0)
                file.seek(cursor.offset)
                feed.resume(cursor.offset_row)
                origin.lines.append((cursor.offset_row, cursor.offset))
            on_failure.pop_all()
        self._open, self._first_row = (file, origin, feed), cursor.row
        return self._open

    def _start_again(self) -> Piece | None:
        log.info("%s was replaced, and is read from its start", self._path)
        self._close()
        self._cursors, self.ended = (), False
        return None

    def _close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open = None


def _pieces(path: Path, selection: ColumnSelection) -> Iterator[tuple[int, Rows]]:
    """A finished file's rows, each piece with the number of its first. Pieces may overlap.

    Polars takes 60 MB, so text is read as a stream for as long as that is sure to give the same.
    If it ceases to be, the reader of files starts from the top, to look ahead or name the fault.
    """
    row, parser = 0, LineParser(selection.channels, selection.options)
    if path.suffix.lower() in TEXT_SUFFIXES:
        with contextlib.suppress(InputError, OSError), path.open("rb") as file:
            for data in itertools.chain(iter(lambda: file.read(_REPLAY_BYTES), b""), [b""]):
                rows = parser.feed(data) if data else parser.finish()
                if not parser.faithful:
                    break
                yield row, rows
                row += len(rows)
            if row and parser.faithful:
                return
    row = 0
    for rows in read_rows(path, selection.channels, selection.options):
        yield row, rows
        row += len(rows)


def _digest(start: bytes) -> bytes:
    return hashlib.blake2b(start, digest_size=16).digest()
