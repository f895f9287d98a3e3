"""Training examples, cut at random from scaled recordings."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hushfleet.data.recordings import Recording, labelled
from hushfleet.data.schema import Schema
from hushfleet.ml.augmentation import Augmentation
from hushfleet.support.arrays import Floats, Ints

_CHUNK_VALUES = 2**18  # readings that are cut at once


def count_windows(recordings: list[Recording], schema: Schema) -> int:
    """Count the windows that a device would answer in these recordings."""
    return sum((len(recording) - schema.window) // schema.hop + 1 for recording in recordings)


class Sampler:
    def __init__(
        self,
        recordings: list[Recording],
        schema: Schema,
        rng: np.random.Generator,
        augmentation: Augmentation,
    ) -> None:
        self._recordings = recordings
        self._schema = schema
        self._rng = rng
        self._augmentation = augmentation
        self._chunk = max(1, _CHUNK_VALUES // (schema.window * len(schema.channels)))
        # How many rows of each recording a window can start at.
        self._choices = np.array([len(recording) for recording in recordings]) - schema.window + 1

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Return unrelated windows, each from a simulated subject of its own, and their labels."""
        sources = self._sources(size)
        starts = self._rng.integers(self._choices[sources])
        return self._cut(sources, starts, subjects=np.arange(size))

    def batches(self, size: int, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this many batches. They are cut several at a time, which is faster."""
        at_once = max(1, self._chunk // size)
        for first in range(0, count, at_once):
            windows, labels = self.batch(size * min(at_once, count - first))
            yield from zip(windows.split(size), labels.split(size), strict=True)

    def runs(self, count: int, longest: int) -> list[tuple[Tensor, Tensor]]:
        """Return runs of consecutive windows and their labels, all from one simulated subject.

        If each run were varied in its own way, that would give away where the label changes.
        """
        sources = self._sources(count)
        hop = self._schema.hop
        choices = self._choices[sources]
        lengths = np.minimum(longest, (choices - 1) // hop + 1)
        firsts = self._rng.integers(choices - (lengths - 1) * hop)
        run = np.arange(count).repeat(lengths)
        starts = firsts[run] + hop * np.concatenate([np.arange(length) for length in lengths])
        windows, labels = self._cut(sources[run], starts, subjects=np.zeros_like(run))
        return [*zip(windows.split(lengths.tolist()), labels.split(lengths.tolist()), strict=True)]

    def survey(self, most: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Yield batches of distinct, evenly spread windows. If the job has a label, each has.

        With those and their labels come the windows that follow them, unless it is a table. Each
        window is from a simulated subject of its own.
        """
        schema = self._schema
        middles = [
            recording.labels[schema.window // 2 :][:choices]
            for recording, choices in zip(self._recordings, self._choices, strict=True)
        ]
        places = np.flatnonzero(labelled(np.concatenate(middles)) | (not schema.label))
        if len(places) > most:
            places = places[np.linspace(0, len(places) - 1, most).astype(np.int64)]
        ends = self._choices.cumsum()
        for first in range(0, len(places), self._chunk):
            some = places[first : first + self._chunk]
            sources = ends.searchsorted(some, "right")
            starts = some - (ends - self._choices)[sources]
            subjects = np.arange(len(some))
            after = np.minimum(starts + schema.window, self._choices[sources] - 1)
            later = None if schema.is_table else self._cut(sources, after, subjects)[0]
            yield *self._cut(sources, starts, subjects), later

    def _sources(self, count: int) -> Ints:
        """Choose recordings at random, in proportion to their lengths."""
        return self._rng.choice(len(self._choices), count, p=self._choices / self._choices.sum())

    def _cut(self, sources: Ints, starts: Ints, subjects: Ints) -> tuple[Tensor, Tensor]:
        """Cut and augment windows. Those with the same number in `subjects` are varied alike."""
        window = self._schema.window
        middles = starts + window // 2
        labels = _take([self._recordings[source].labels for source in sources], middles)
        paces = self._augmentation.paces(subjects)[:, None]
        last = self._choices[sources, None] + window - 2
        steps = np.clip(middles[:, None] + paces * (np.arange(window) - window // 2), 0, last)
        # Between two rows a reading is interpolated. Repeating one would add high frequencies.
        either_side = np.stack([np.floor(steps), np.ceil(steps)], 1).astype(np.int64)
        rows = _take([self._recordings[source].rows for source in sources], either_side)
        onward = torch.from_numpy(steps % 1).to(rows.dtype)[..., None]
        windows = torch.lerp(rows[:, 0], rows[:, 1], onward).mT
        return self._augmentation.vary(windows, subjects), labels


def _take(arrays: list[Floats], places: Ints) -> Tensor:
    """Index each array by its own places. Joining them first would cost more with more data."""
    taken = [array.take(at, axis=0) for array, at in zip(arrays, places, strict=True)]
    return torch.from_numpy(np.array(taken))
