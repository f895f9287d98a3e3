"""Keeping the recent signal as CSV files, for the device to train on."""

import contextlib
import csv
import io
import os
from pathlib import Path

import msgspec
import numpy as np

from hushfleet.support import files
from hushfleet.support.arrays import Ints
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import StorageError
from hushfleet.support.formats import Document
from hushfleet_edge.health import warn
from hushfleet_edge.settings import RecordingSettings
from hushfleet_edge.sources.readings import Cursor, Origin, Readings, cursors_at
from hushfleet_edge.storage import on_disk
from hushfleet_edge.uplink.outbox import Outbox

# Lines are written after this long or at this size, whichever comes first.
WRITE_S = 300
WRITE_BYTES = 2**20
_CALL_BYTES = 100  # added for each call, since many small ones take more memory than their text
_PARTS = 16  # so that the oldest file is a small share of the whole
_PATTERN = "signal-" + "[0-9]" * 9 + ".csv"


class RecorderProgress(Document, frozen=True):
    """How far the recordings are on disk."""

    KIND = "recorder progress"

    cursors: dict[str, Cursor] = msgspec.field(default_factory=dict)


class Recorder:
    """Writes readings to numbered files, and starts a new one at each gap.

    Beyond `max_mb` the oldest files go, unless someone has put a label file beside them.
    With an `outbox` to keep its progress in, it records no row twice.
    """

    def __init__(
        self, settings: RecordingSettings, clock: Clock = SYSTEM_CLOCK, outbox: Outbox | None = None
    ) -> None:
        self.progress = (outbox and outbox.load(RecorderProgress)) or RecorderProgress()
        self._earlier_cursors = self.progress.cursors
        self._next_rows = dict[Origin, int]()  # after the lines that wait
        self._predating_clock = dict[Path, Readings]()  # files, each with some of its readings
        self._outbox = outbox
        self._settings = settings
        self._clock = clock
        self._limit = settings.max_mb * 1e6
        try:
            files.make_folder(settings.folder)
            paths = sorted(settings.folder.glob(_PATTERN))
            if paths:  # a power cut may have left half a line
                os.truncate(paths[-1], paths[-1].read_bytes().rfind(b"\n") + 1)
            self._sizes = {path: path.stat().st_size for path in paths}
            if paths and not self._sizes[paths[-1]]:
                self._remove(paths[-1])
        except OSError as error:
            raise StorageError(f"cannot use {settings.folder}: {error.strerror}") from None
        self._number = int(paths[-1].stem.removeprefix("signal-")) if paths else 0
        self._waiting = dict[Path, io.StringIO]()
        self._path: Path | None = None  # the file that is being added to
        self._size = 0  # of that file, with the lines that wait
        self._unwritten = 0
        self._due = self._clock.monotonic() + WRITE_S

    def add(self, given: Readings) -> None:
        if not (readings := given.after(self._earlier_cursors)):
            return
        self._next_rows[readings.origin] = readings.next_row
        times = _time_cells(readings.times, readings.timestamped)
        columns = [times, *readings.columns(self._settings.channels).T.tolist()]
        if self._settings.label:
            columns.append(map(_inert, readings.labels or [None] * len(readings)))
        lines = self._lines_for(readings)
        before = lines.tell()
        csv.writer(lines, lineterminator="\n").writerows(zip(*columns, strict=True))
        self._size += lines.tell() - before
        self._unwritten += lines.tell() - before + _CALL_BYTES

    def write_due(self, now: float) -> None:
        full = self._unwritten >= min(WRITE_BYTES, self._limit / _PARTS)
        first = next(iter(self._predating_clock.values()), None)
        if now >= self._due or full or (first and first.clock_step(self._clock) is not None):
            self.flush()

    def flush(self) -> None:
        """Write the lines that wait, and remove the oldest files if there are too many."""
        for path, lines in self._waiting.items():
            self._append(path, lines.getvalue().encode())
        self._waiting.clear()
        self._correct_times()
        if self._outbox and (cursors := cursors_at(self._next_rows)):
            self.progress = RecorderProgress(cursors)
            self._outbox.save(self.progress)
        self._next_rows.clear()
        self._unwritten = 0
        self._due = self._clock.monotonic() + WRITE_S
        total = sum(map(on_disk, self._sizes.values()))
        for path in list(self._sizes)[:-1]:
            if total <= self._limit:
                break
            total -= on_disk(self._sizes[path])
            self._remove(path)

    def _lines_for(self, readings: Readings) -> io.StringIO:
        """Return the waiting lines of the file that these readings belong in."""
        settings = self._settings
        same_clock = readings.predates_clock == (self._path in self._predating_clock)
        if readings.continues and same_clock and self._path and self._size < self._limit / _PARTS:
            return self._waiting.setdefault(self._path, io.StringIO())
        self._number += 1
        self._size = 0
        self._path = settings.folder / f"signal-{self._number:09}.csv"
        lines = self._waiting[self._path] = io.StringIO()
        if readings.predates_clock:
            self._predating_clock[self._path] = readings.part(0, 1)
        # Times of arrival are uneven, and under the name "time" training would see gaps in them.
        header = ["time" if readings.timestamped else "arrival", *settings.channels]
        if settings.label:
            header.append(settings.label)
        csv.writer(lines, lineterminator="\n").writerow(header)
        return lines

    def _correct_times(self) -> None:
        """Once the clock is set, rewrite the files that were recorded before it was."""
        for path, first in list(self._predating_clock.items()):
            if (step := first.clock_step(self._clock)) is None:
                return
            del self._predating_clock[path]
            if path == self._path:
                self._path = None
            if path not in self._sizes:
                continue
            try:
                header, *lines = path.read_bytes().splitlines(keepends=True)
                old, rests = zip(*(line.split(b",", 1) for line in lines), strict=True)
                new = _time_cells(_times(old, first.timestamped) + step, first.timestamped)
                lines = [f"{time},".encode() + rest for time, rest in zip(new, rests, strict=True)]
                files.write(path, b"".join([header, *lines]), replace=True)
                self._sizes[path] = path.stat().st_size
            except (OSError, ValueError, StorageError) as error:
                warn(f"cannot correct the times in {path}: {error}")

    def _append(self, path: Path, data: bytes) -> None:
        size = self._sizes.get(path, 0)
        try:
            with path.open("r+b" if size else "wb") as file:
                file.seek(size)
                file.write(data)
                file.flush()
                files.sync_contents(file.fileno())
            if not size:
                files.sync(path.parent)
            self._sizes[path] = size + len(data)
        except OSError as error:
            warn(f"cannot record in {path.parent}: {error.strerror}")
            self._path = None  # what follows the loss starts a new file
            with contextlib.suppress(OSError):
                if size:
                    os.truncate(path, size)
                else:
                    path.unlink()

    def _remove(self, path: Path) -> None:
        del self._sizes[path]
        if not path.with_suffix(".labels.csv").exists():
            with contextlib.suppress(OSError):
                path.unlink()


def _time_cells(times: Ints, timestamped: bool) -> list[object]:
    if timestamped:
        return list(np.datetime_as_string(times.view("datetime64[us]"), timezone="UTC").tolist())
    return list((times / 1e6).tolist())


def _times(cells: tuple[bytes, ...], timestamped: bool) -> Ints:
    """Read back what `_time_cells` gave."""
    if timestamped:
        return np.array([cell[:-1].decode() for cell in cells], "datetime64[us]").view(np.int64)
    return np.array([round(float(cell) * 1e6) for cell in cells])


def _inert(label: str | None) -> str | None:
    """Put a space before a label such as =A1, or a spreadsheet would run it. Parsers drop that."""
    return f" {label}" if label and label[0] in "=+-@" else label
