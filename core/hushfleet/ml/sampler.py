"""Training examples, cut at random from scaled recordings and varied as if from other subjects."""

import numpy as np
import torch
from torch import Tensor

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Schema
from hushfleet.support.arrays import Floats, Ints

# No two sensors sit or are calibrated alike, and no two people or machines keep the same pace.
GAIN_JITTER = 0.15
MIX_JITTER = 0.15
OFFSET_JITTER = 0.12
PACE_JITTER = 0.15
# A network would learn a small table by heart. Noise on its inputs acts as a ridge penalty, so like
# one it fades as sqrt(columns / rows), where the rows are the whole fleet's.
TABLE_NOISE = 2.5
# A share of the inputs is also set to zero: this many times the size of the noise.
TABLE_BLANKS = 0.15


class AugmentingSampler:
    def __init__(
        self,
        recordings: list[Recording],
        schema: Schema,
        rng: np.random.Generator,
        in_fleet: float = 0,
    ) -> None:
        """`in_fleet` is how many examples all of the sites have, if these are not all."""
        self._recordings = recordings
        self._schema = schema
        self._rng = rng
        # How many rows of each recording a window can start at.
        self._choices = np.array([len(recording) for recording in recordings]) - schema.window + 1
        self._in_fleet = in_fleet or len(self)

    def __len__(self) -> int:
        """Count the windows that a device would answer in these recordings."""
        return int(((self._choices - 1) // self._schema.hop + 1).sum())

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Return unrelated windows, each from a simulated subject of its own, and their labels."""
        sources = self._sources(size)
        starts = self._rng.integers(self._choices[sources])
        return self._cut(sources, starts, subjects=np.arange(size))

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

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.standard_normal(shape, np.float32))

    def _sources(self, count: int) -> Ints:
        """Choose recordings at random, in proportion to their lengths."""
        return self._rng.choice(len(self._choices), count, p=self._choices / self._choices.sum())

    def _cut(self, sources: Ints, starts: Ints, subjects: Ints) -> tuple[Tensor, Tensor]:
        """Cut and augment windows. Those with the same number in `subjects` are varied alike."""
        window = self._schema.window
        channels = len(self._schema.channels)
        count = int(subjects[-1]) + 1
        labels = _take([self._recordings[s].labels for s in sources], starts + window // 2)
        signals = [self._recordings[source].rows for source in sources]
        if window == 1:
            rows = _take(signals, starts)
            noise = min(1, TABLE_NOISE * (channels / self._in_fleet) ** 0.5)
            kept = torch.from_numpy(self._rng.random(rows.shape) >= TABLE_BLANKS * noise)
            return (kept * (rows + noise * self.normal(*rows.shape)))[..., None], labels

        pace = np.exp(self._rng.normal(0, PACE_JITTER, (count, 1)))[subjects]
        steps = starts[:, None] + window // 2 + pace * (np.arange(window) - window // 2)
        last = self._choices[sources, None] + window - 2
        rows = _take(signals, np.clip(steps.round().astype(np.int64), 0, last))
        gain = torch.diag_embed(1 + GAIN_JITTER * self.normal(count, channels))
        blend = MIX_JITTER * (6 / channels) ** 0.5 * self.normal(count, channels, channels)
        offset = OFFSET_JITTER * self.normal(count, channels, 1)
        return (gain + blend)[subjects] @ rows.mT + offset[subjects], labels


def _take(arrays: list[Floats], places: Ints) -> Tensor:
    """Index each array by its own places. Joining them first would cost more with more data."""
    return torch.from_numpy(np.array([a[at] for a, at in zip(arrays, places, strict=True)]))
