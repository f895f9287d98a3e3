"""The signal's way to the cloud: rows -> segments -> a spool on disk -> cells on a fixed beat.

How well a signal compresses tells what it shows. So nothing here changes when a cell leaves, and
what the spool holds or drops is told only to the device's own log.
"""

import secrets
import time
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfleet.codecs import cells
from hushfleet.release import Release
from hushfleet.support import processes
from hushfleet.support.formats import Document
from hushfleet_edge import settings
from hushfleet_edge.archive import compressor
from hushfleet_edge.archive.compressor import Stretch
from hushfleet_edge.health import warn
from hushfleet_edge.sources import Cursor, Origin
from hushfleet_edge.sources.timeline import Run
from hushfleet_edge.storage import Spool
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Place, Sealer
from hushfleet_edge.uplink.uploader import MONTH_S

SEGMENT_ROWS, SEGMENT_VALUES = 8192, 2**16
BATCH_VALUES = 2**19  # that may wait for the compressor
_LEAD_S = 1  # a cell is put together this long before it is due, so that the work cannot be timed
_GATHER_S = 60  # at least, since each batch starts a process
_SAMPLE = 512  # segments that the suggested rate rests on


class Archived(Document, frozen=True):
    KIND = "archive progress"

    stream: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(16))
    cells: int = 0
    segments: int = 0  # ever spooled, so also the next one's number
    sent: int = 0  # those below this number are in queued cells, or were dropped
    cursors: dict[str, Cursor] = {}  # noqa: RUF012  (msgspec copies it)
    raw_bytes: int = 0  # as float32
    compressed_bytes: int = 0
    padded_bytes: int = 0
    latest: float = 0  # the time of the latest reading that it has been given


@dataclass
class _Batch:
    stretches: list[Stretch] = field(default_factory=list)
    ends: dict[Origin, int] = field(default_factory=dict)
    values: int = 0


class Archive:
    def __init__(
        self,
        chosen: settings.ArchiveSettings,
        folder: Path,
        outbox: Outbox,
        sealer: Sealer,
        counts: Counter[str],
    ) -> None:
        self._settings, self._outbox, self._sealer, self._counts = chosen, outbox, sealer, counts
        self._spool = Spool(folder / "spool")
        self._spool.open()
        newest = max(self._spool.sizes, default=-1)
        self.saved = outbox.load(Archived) or Archived(segments=newest + 1)
        for number in list(self._spool.sizes):
            if not self.saved.sent <= number < self.saved.segments:
                self._spool.remove(number)

        self._runs, self._rows, self._cut_due = list[Run](), 0, 0.0
        self._seconds, self._last_time = 0.0, 0
        self._bounds = dict[str, float]()
        self._batch = _Batch()
        self._work: tuple[_Batch, Future[list[bytes]]] | None = None
        self._sample = deque[tuple[int, float]](maxlen=_SAMPLE)  # bytes, and seconds of signal

        self._packer, self._unpacker = cells.Packer(chosen.cell_bytes), cells.Unpacker()
        self._packed = deque[int]()  # the segments that the packer has
        self._cell: tuple[bytes, int] | None = None  # and how many of those it completes
        self._due = time.monotonic() + chosen.every

    @property
    def behind(self) -> bool:
        return self._batch.values > BATCH_VALUES

    @property
    def spooled(self) -> int:
        return len(self._spool.sizes)

    def use(self, release: Release) -> None:
        self.cut()
        self._release, self._bounds = (
            release,
            self._settings.bounds(release.job_config.data.channels),
        )
        self._segment_rows = min(SEGMENT_ROWS, SEGMENT_VALUES // len(self._bounds))

    def add(self, run: Run) -> None:
        if self._batch.values > 2 * BATCH_VALUES:
            self._counts["rows_not_archived"] += len(run)
            return warn("compression is behind the sensor, and the archive misses rows")
        if not self._runs:
            self._cut_due = time.monotonic() + max(self._settings.every, _GATHER_S)
        if run.timed or not run.origin.cursor(0):  # a file without times does not show its rate
            before = self._last_time if run.continues else run.times[0]
            self._seconds += max(0, run.times[-1] - before) / 1e6
        self._last_time = run.times[-1]
        self.saved = replace(self.saved, latest=max(self.saved.latest, int(run.times.max()) / 1e6))
        self._runs.append(run)
        self._rows += len(run)
        if self._rows >= self._segment_rows:
            self.cut()
        return None

    def compress_due(self, now: float) -> None:
        if self._runs and now >= self._cut_due:
            self.cut()
        if self._work and self._work[1].done():
            self._store()
        if self._batch.stretches and not self._work:
            self._start()

    def queue_due(self, now: float) -> None:
        if not self._cell and now >= self._due - _LEAD_S:
            self._cell = self._next_cell()
        if self._cell and now >= self._due:
            every, (cell, completed), self._cell = self._settings.every, self._cell, None
            self._due += every * ((now - self._due) // every + 1)
            self._queue(cell, [self._packed.popleft() for _ in range(completed)])

    def flush(self) -> None:
        """Wait until every row is in the spool."""
        self.cut()
        while self._work or self._batch.stretches:
            self._store() if self._work else self._start()

    def cost(self) -> str:
        size, every = self._settings.cell_bytes, self._settings.every
        return f"the archive costs {size * MONTH_S / every / 1e6:,.0f} MB a month"

    def summary(self) -> str:
        saved = self.saved
        text = (
            f"archive: {saved.raw_bytes:,} bytes as float32, {saved.compressed_bytes:,} "
            f"compressed, {saved.padded_bytes:,} queued with padding, and {self.spooled:,} "
            "segments in the spool"
        )
        if seconds := sum(seconds for _, seconds in self._sample):
            sizes, size = [size for size, _ in self._sample], self._settings.cell_bytes
            every = cells.suggest_interval(sizes, seconds / len(sizes), cell_bytes=size)
            text += f". Suggested: every = {max(every, 0.1):.3g}"
        return text

    def cut(self) -> None:
        """Turn the rows so far into stretches, for the compressor."""
        runs, seconds = self._runs, self._seconds
        self._runs, self._rows, self._seconds = [], 0, 0
        if not runs:
            return
        values = np.concatenate([run.columns(tuple(self._bounds)) for run in runs])
        times = np.concatenate([run.times for run in runs])
        parts = max(1, len(times) // self._segment_rows)
        for some in zip(np.array_split(values, parts), np.array_split(times, parts), strict=True):
            self._batch.stretches.append(Stretch(*some, self._bounds, seconds / parts))
        self._batch.ends |= {run.origin: run.row + len(run) for run in runs}
        self._batch.values += values.size

    def _start(self) -> None:
        batch, self._batch = self._batch, _Batch()
        try:
            self._work = batch, processes.call(compressor.compress, batch.stretches)
        except OSError as error:
            self._lose(batch, error)

    def _store(self) -> None:
        assert self._work
        (batch, future), self._work, saved = self._work, None, self.saved
        if error := future.exception():
            return self._lose(batch, error)
        segments = future.result()
        self._spool.settle()
        for index, (stretch, data) in enumerate(zip(batch.stretches, segments, strict=True)):
            self._spool.put(saved.segments + index, data)
            self._sample.append((len(data), stretch.seconds))
        if dropped := self._spool.trim(self._settings.spool_mb * 1e6):
            self._counts["archive_segments_dropped"] += dropped
            warn("the archive's spool is full, and its oldest signal goes. Lower `every`.")
        ends = {origin.name: at for origin, row in batch.ends.items() if (at := origin.cursor(row))}
        self.saved = replace(
            saved,
            segments=saved.segments + len(segments),
            cursors=saved.cursors | ends,
            raw_bytes=saved.raw_bytes + 4 * batch.values,
            compressed_bytes=saved.compressed_bytes + sum(map(len, segments)),
        )
        return self._outbox.save(self.saved)

    def _lose(self, batch: _Batch, cause: BaseException) -> None:
        self._counts["rows_not_archived"] += sum(len(s.times) for s in batch.stretches)
        warn(f"compression failed, and the archive misses rows: {cause}")

    def _next_cell(self) -> tuple[bytes, int]:
        after = self._packed[-1] if self._packed else -1
        for number in [n for n in self._spool.sizes if n > after]:
            if self._packer.backlog_bytes >= self._settings.cell_bytes:
                break
            if data := self._spool.get(number):
                self._packer.add(data)
                self._packed.append(number)
            else:
                self._counts["archive_segments_dropped"] += 1
                self._spool.remove(number)
        cell = self._packer.cell()
        # A segment leaves the spool once a reader would have all of it.
        return cell, len(list(self._unpacker.blocks([cell])))

    def _queue(self, cell: bytes, completed: list[int]) -> None:
        saved = self.saved
        place = Place(saved.stream, saved.cells)
        record = self._sealer.seal_cell(self._release, cell, place, saved.latest)
        sent = completed[-1] + 1 if completed else saved.sent
        padded = saved.padded_bytes + len(cell)
        self.saved = replace(saved, cells=saved.cells + 1, sent=sent, padded_bytes=padded)
        self._outbox.add(record, self.saved)
        for number in completed:
            self._spool.remove(number)
