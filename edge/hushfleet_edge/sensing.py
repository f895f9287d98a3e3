"""From recordings to local answers, and to requests of one fixed size."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from hushfleet import records
from hushfleet.arrays import Floats
from hushfleet.data.tables import read_table
from hushfleet.formats import Document
from hushfleet.release import Release
from hushfleet_edge.inference import DeviceStage
from hushfleet_edge.outbox import Outbox
from hushfleet_edge.sealing import Place, Sealer


@dataclass(frozen=True)
class LocalAnswer:
    window: int
    file: str
    row: int  # of the window's first reading, from 1
    label: str
    confidence: float


class Progress(Document, frozen=True):
    """What is safely in the outbox, so that a restart neither repeats a window nor skips one."""

    KIND = "progress"

    stream: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(16))
    records: int = 0
    windows: int = 0
    rows_done: dict[bytes, int] = {}  # noqa: RUF012  (msgspec copies it) for each recording
    release: int = 0
    context: bytes = b""  # the last latents of that release
    inference_s: float = 0
    sealing_s: float = 0


class Sensing:
    """One release's view of the stream."""

    def __init__(
        self,
        release: Release,
        outbox: Outbox,
        sealer: Sealer,
        emit: Callable[[list[LocalAnswer]], None],
    ) -> None:
        self.release, self._outbox, self._sealer, self._emit = release, outbox, sealer, emit
        self._stage, self._context = DeviceStage(release), release.recipe.context
        self._saved = outbox.load(Progress) or Progress()
        self._rows_done, self._inference_s = dict(self._saved.rows_done), self._saved.inference_s
        # [step, latent]: the context, then the windows that wait for a request.
        self._latents = np.zeros(release.plan.contract.request.shape[::-1], np.float32)
        self._waiting, self._start, self._end = 0, 0.0, 0.0
        if self._saved.release == release.version:
            context = np.frombuffer(self._saved.context, np.float32)
            self._latents.ravel()[: len(context)] = context

    def replay(self, path: Path) -> None:
        """Answer the windows of a recording that were not answered before."""
        schema = self.release.recipe.data
        rows = read_table(path).numbers(schema.channels)
        # A file that has grown is the same recording. One that was replaced is not.
        name = hashlib.sha256(bytes(path.resolve()) + rows[:1].tobytes()).digest()
        row = self._rows_done.get(name, 0)
        windows = schema.windows(self.release.scaling.apply(rows[row:]))
        while len(windows):
            room = self.release.windows_per_request - self._waiting
            chunk, windows = windows[:room], windows[room:]
            self._answer(chunk, path, row)
            row = self._rows_done[name] = row + len(chunk) * schema.hop
            if len(chunk) == room:
                self.flush()

    def flush(self) -> None:
        """Queue the waiting windows, padded to a full request."""
        if not self._waiting:
            return
        saved, count, began = self._saved, self._waiting, time.thread_time()
        release = self.release.version

        place = Place(saved.stream, saved.records, saved.windows)
        sidecar = records.Sidecar(np.linspace(self._start, self._end, count), np.zeros(count))
        # Answers to the padding would tell a reader more of the last latents, unless it is random.
        padding = self._latents[self._context + count :]
        padding.ravel()[:] = np.frombuffer(secrets.token_bytes(padding.size), np.int8) / 128
        record = self._sealer.seal_latents(self.release, self._latents.T, place, sidecar)
        context = self._latents[count : count + self._context].copy()
        self._saved = msgspec.structs.replace(
            saved,
            records=saved.records + 1,
            windows=saved.windows + count,
            rows_done=self._rows_done,
            release=release,
            context=context.tobytes(),
            inference_s=self._inference_s,
            sealing_s=saved.sealing_s + time.thread_time() - began,
        )
        self._outbox.add(record, self._saved)
        self._latents[: self._context], self._latents[self._context :] = context, 0
        self._waiting = 0

    def _answer(self, windows: Floats, path: Path, row: int) -> None:
        began = time.thread_time()
        latents, scores = self._stage(windows)
        self._inference_s += time.thread_time() - began
        first, hop = self._saved.windows + self._waiting, self.release.recipe.data.hop
        self._emit(
            [
                LocalAnswer(first + index, str(path), row + index * hop + 1, *verdict)
                for index, verdict in enumerate(self.release.verdicts(scores))
            ]
        )
        self._end = time.time()
        if not self._waiting:
            self._start = self._end
        self._latents[self._context + self._waiting :][: len(latents)] = latents
        self._waiting += len(latents)
