"""Keeping the recent signal as CSV files, for the device to train on."""

import contextlib
import csv
import io
import os
import time
from pathlib import Path

import numpy as np

from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.settings import RecordingSettings
from hushfleet_edge.sources.timeline import Run
from hushfleet_edge.storage import on_disk

WRITE_S, WRITE_BYTES = 300, 2**20  # whichever comes first
_PARTS = 16  # so that the oldest file is a small share of the whole
_PATTERN = "signal-" + "[0-9]" * 9 + ".csv"


class Recorder:
    """A file ends at each gap. The oldest go, unless someone has put a label file beside them."""

    def __init__(self, settings: RecordingSettings) -> None:
        self._settings, self._limit = settings, settings.max_mb * 1e6
        try:
            files.make_folder(settings.folder)
            paths = sorted(settings.folder.glob(_PATTERN))
            if paths:  # a power cut may have left half a line
                os.truncate(paths[-1], paths[-1].read_bytes().rfind(b"\n") + 1)
            self._sizes = {path: path.stat().st_size for path in paths}
            if paths and not self._sizes[paths[-1]]:
                self._remove(paths[-1])
        except OSError as error:
            raise InputError(f"cannot use {settings.folder}: {error.strerror}") from None
        self._number = int(paths[-1].stem.removeprefix("signal-")) if paths else 0
        self._waiting = dict[Path, io.StringIO]()
        self._path: Path | None = None
        self._size = self._unwritten = 0
        self._due = time.monotonic() + WRITE_S

    def add(self, run: Run) -> None:
        settings = self._settings
        lines = self._lines(run)
        before = lines.tell()
        stamps = run.times.view("datetime64[us]")
        times = np.datetime_as_string(stamps, timezone="UTC") if run.timed else run.times / 1e6
        columns = run.columns(settings.channels).T.tolist()
        labels = [map(_inert, run.labels or [None] * len(run))] if settings.label else []
        csv.writer(lines, lineterminator="\n").writerows(
            zip(times.tolist(), *columns, *labels, strict=True)
        )
        self._size += lines.tell() - before
        self._unwritten += lines.tell() - before + 100

    def write_due(self, now: float) -> None:
        if now >= self._due or self._unwritten >= min(WRITE_BYTES, self._limit / _PARTS):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._unwritten, self._due = 0, time.monotonic() + WRITE_S
        for path, lines in waiting.items():
            self._append(path, lines.getvalue().encode())
        total = sum(map(on_disk, self._sizes.values()))
        for path in list(self._sizes)[:-1]:
            if total <= self._limit:
                break
            total -= on_disk(self._sizes[path])
            self._remove(path)

    def _lines(self, run: Run) -> io.StringIO:
        settings = self._settings
        if run.continues and self._path and self._size < self._limit / _PARTS:
            return self._waiting.setdefault(self._path, io.StringIO())
        self._number, self._size = self._number + 1, 0
        self._path = settings.folder / f"signal-{self._number:09}.csv"
        lines = self._waiting[self._path] = io.StringIO()
        # Times of arrival are uneven, and under the name "time" training would see gaps in them.
        header = [
            "time" if run.timed else "arrival",
            *settings.channels,
            *filter(None, [settings.label]),
        ]
        csv.writer(lines, lineterminator="\n").writerow(header)
        return lines

    def _append(self, path: Path, data: bytes) -> None:
        size = self._sizes.get(path, 0)
        try:
            with path.open("r+b" if size else "wb") as file:
                file.seek(size)
                file.write(data)
                file.flush()
                os.fdatasync(file.fileno())
            if not size:
                files.sync(path.parent)
            self._sizes[path] = size + len(data)
        except OSError as error:
            warn(f"cannot record in {path.parent}: {error.strerror}")
            self._path = None  # what follows the loss starts a new file
            with contextlib.suppress(OSError):
                os.truncate(path, size) if size else path.unlink()

    def _remove(self, path: Path) -> None:
        del self._sizes[path]
        if not path.with_suffix(".labels.csv").exists():
            with contextlib.suppress(OSError):
                path.unlink()


def _inert(label: str | None) -> str | None:
    """A spreadsheet would run a label such as =A1, but not after a space, which readers drop."""
    return f" {label}" if label and label[0] in "=+-@" else label
