"""From rows to local answers, and to requests of one fixed size."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfleet.data.schema import CLIP
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.records import SealedMetadata
from hushfleet.release import Release
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.formats import Document
from hushfleet_edge.sources import Cursor, Origin
from hushfleet_edge.sources.timeline import Run
from hushfleet_edge.uplink.batcher import Batcher, request_bytes
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Place, Sealer

_HELD_REQUESTS = 32
_BATCH_VALUES = 2**15  # readings in one call of the model: its activations then stay in cache


class LocalAnswer(msgspec.Struct, frozen=True, gc=False):
    window: int
    time: float  # of the window's last row, in seconds since 1970
    source: str
    row: int  # of the window's first reading, from 1
    label: str | float
    confidence: float | None
    anomaly: float
    alert: bool


class Progress(Document, frozen=True):
    """What is safely in the outbox, so that a restart neither repeats a window nor skips one."""

    KIND = "progress"

    stream: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(16))
    records: int = 0
    windows: int = 0
    cursors: dict[str, Cursor] = {}  # noqa: RUF012  (msgspec copies it) for each file
    release: int = 0
    context: bytes = b""  # the last latents of that release
    quota: int = 0  # its windows in a request
    inference_s: float = 0
    sealing_s: float = 0


@dataclass(frozen=True)
class Batch:
    """Windows that are answered, and not yet queued."""

    origin: Origin
    next_rows: range  # for each window, where the one after it starts
    latents: Floats
    times: Floats
    anomaly: Floats
    answered: float  # by the monotonic clock

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, part: slice) -> "Batch":
        arrays = self.latents[part], self.times[part], self.anomaly[part]
        return Batch(self.origin, self.next_rows[part], *arrays, self.answered)


class WindowPredictor:
    """Cuts runs into windows, and answers each as soon as its last row is here."""

    def __init__(
        self,
        release: Release,
        stage: DeviceStage,
        emit: Callable[[list[LocalAnswer]], None],
        counts: Counter[str],
        before: "WindowPredictor | int" = 0,
    ) -> None:
        """`before` is the last release's answerer, or the number of the first window."""
        self._release, self._stage, self._emit, self._counts = release, stage, emit, counts
        self._schema = schema = release.job_config.data
        self._mean = np.array(release.scaling.mean)
        self._deviation = np.array(release.scaling.deviation)
        self._threshold = release.anomaly_threshold or np.inf
        self._batch = max(1, _BATCH_VALUES // (schema.window * len(schema.channels)))
        self._steps = np.arange(self._batch)[:, None] * schema.hop + np.arange(schema.window)
        self._window: int = before if isinstance(before, int) else before._window
        self._tail: Floats = np.empty((0, len(schema.channels)))  # rows that a window still needs
        if not isinstance(before, int) and before._schema.channels == schema.channels:
            self._tail = before._tail[max(0, len(before._tail) - schema.window + 1) :]
        self._unseen = 0  # of those, the rows that are not yet counted
        self.seconds = 0.0

    def answer(self, run: Run) -> list[Batch]:
        schema, rows = self._schema, run.columns(self._schema.channels)
        held = len(self._tail) if run.continues else 0
        self._unseen = min(self._unseen, held) + len(rows)
        self._tail = rows = np.concatenate([self._tail, rows]) if held else rows
        if len(rows) < schema.window:
            return []
        scaled, hop, batches = self._scaled(rows), schema.hop, []
        starts = range(0, len(rows) - schema.window + 1, hop)
        self._tail = rows[len(starts) * hop :]
        for index in range(0, len(starts), self._batch):
            some = starts[index : index + self._batch]
            windows = scaled[some.start :].take(self._steps[: len(some)], 0).swapaxes(1, 2)
            times = run.times[some.start + schema.window - 1 - held :: hop][: len(some)]
            batches.append(self._answer(windows, times, run.origin, run.row - held + some.start))
        return batches

    def _scaled(self, rows: Floats) -> Floats:
        """Bad readings are mended and never dropped, since the cloud sees counts of windows."""
        with np.errstate(over="ignore"):
            scaled = (rows - self._mean) / self._deviation
        unseen, self._unseen = self._unseen, 0
        if np.abs(scaled).max() <= CLIP:
            return np.asarray(scaled, np.float32)
        self._counts["missing_values"] += int(np.isnan(scaled[-unseen:]).sum())
        self._counts["out_of_range_values"] += int((np.abs(scaled[-unseen:]) > CLIP).sum())
        with np.errstate(over="ignore"):
            return self._release.scaling.apply(rows)

    def _answer(self, windows: Floats, micros: Ints, origin: Origin, row: int) -> Batch:
        began = time.thread_time()
        latents, scores, anomaly = self._stage(windows)
        self.seconds += time.thread_time() - began
        times, hop, first = micros / 1e6, self._schema.hop, self._window
        each = zip(times.tolist(), self._release.verdicts(scores), anomaly.tolist(), strict=True)
        self._emit(
            [
                LocalAnswer(
                    first + index,
                    when,
                    origin.name,
                    row + index * hop + 1,
                    *verdict,
                    round(score, 6),
                    score > self._threshold,
                )
                for index, (when, verdict, score) in enumerate(each)
            ]
        )
        self._window += len(times)
        self._counts["windows"] += len(times)
        next_rows = range(row + hop, row + hop * (len(times) + 1), hop)
        return Batch(origin, next_rows, latents, times, anomaly, time.monotonic())


class Requests:
    """Gathers one release's latents, and queues them with the progress that they stand for."""

    def __init__(
        self,
        release: Release,
        outbox: Outbox,
        sealer: Sealer,
        max_delay: float,
        before_queuing: Callable[[Progress], Progress] = lambda progress: progress,
    ) -> None:
        self._release, self._outbox, self._sealer = release, outbox, sealer
        self._before_queuing = before_queuing
        saved = outbox.load(Progress) or Progress()
        if saved.release != release.version:
            blank = bytes(4 * release.job_config.context * release.plan.contract.request.shape[0])
            saved = replace(saved, release=release.version, context=blank, quota=0)
        self._saved, self._pace = (
            saved,
            Batcher(release.windows_per_request, max_delay, saved.quota),
        )
        self._batches, self._waiting = deque[Batch](), 0
        self._bytes = request_bytes(release)

    @property
    def waiting(self) -> int:
        return self._waiting

    @property
    def blocked(self) -> bool:
        """Whether a full request waits, and would push a record out of the queue."""
        return self._waiting >= self._pace.capacity and not self._outbox.has_room(self._bytes)

    def add(self, batches: list[Batch]) -> None:
        self._batches += batches
        self._waiting += sum(map(len, batches))

    def queue_due(self, now: float, *, if_room: bool = False) -> None:
        while self._may_queue(if_room):
            if not (count := self._pace.due(self._waiting, now - self._batches[0].answered)):
                break
            self._queue(count)

    def shed(self) -> None:
        """While nothing may be sealed, latents wait in memory, and the oldest go."""
        while self._waiting > _HELD_REQUESTS * (count := self._pace.capacity):
            self._taken(count)
            saved = self._saved
            self._saved = replace(saved, records=saved.records + 1, windows=saved.windows + count)
            self._outbox.count_dropped(self._saved)

    def flush(self, *, if_room: bool = False) -> None:
        while self._may_queue(if_room):
            self._queue(min(self._waiting, self._pace.capacity))

    def _may_queue(self, if_room: bool) -> bool:
        return bool(self._waiting) and (not if_room or self._outbox.has_room(self._bytes))

    def _queue(self, count: int) -> None:
        began, saved, batches = time.thread_time(), self._saved, self._taken(count)
        width, steps = self._release.plan.contract.request.shape
        context = np.frombuffer(saved.context, np.float32).reshape(-1, width)
        # The model's fast tanh can overshoot by a rounding error. Nothing may fail on a value.
        real = np.nan_to_num(np.concatenate([context, *(b.latents for b in batches)])).clip(-1, 1)
        # Answers to the padding would tell a reader more of the last latents, unless it is random.
        noise = np.frombuffer(secrets.token_bytes((steps - len(real)) * width), np.int8) / 128
        sealed_metadata = SealedMetadata(
            np.concatenate([batch.times for batch in batches]),
            np.concatenate([batch.anomaly for batch in batches]),
        )
        place = Place(saved.stream, saved.records, saved.windows)
        latents = np.concatenate([real, noise.reshape(-1, width)]).T
        record = self._sealer.seal_latents(self._release, latents, place, sealed_metadata)
        ends = {batch.origin: batch.next_rows[-1] for batch in batches}
        cursors = {origin.name: at for origin, row in ends.items() if (at := origin.cursor(row))}
        progress = replace(
            saved,
            records=saved.records + 1,
            windows=saved.windows + count,
            cursors=saved.cursors | cursors,
            context=real[count:].tobytes(),
            quota=self._pace.quota,
            sealing_s=saved.sealing_s + time.thread_time() - began,
        )
        self._saved = self._before_queuing(progress)
        self._outbox.add(record, self._saved)

    def _taken(self, count: int) -> list[Batch]:
        self._waiting, taken = self._waiting - count, []
        while count:
            batch = self._batches.popleft()
            taken.append(batch[:count])
            if len(batch) > count:
                self._batches.appendleft(batch[count:])
            count -= len(taken[-1])
        return taken
