"""Training examples, cut at random from scaled recordings and varied as strangers' would be."""

import numpy as np
import torch
from torch import Tensor

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Schema
from hushfleet.support.arrays import Floats, Ints

# No two sensors sit or are calibrated alike, and no two people or machines keep the same pace.
GAIN_JITTER, MIX_JITTER, OFFSET_JITTER, PACE_JITTER = 0.15, 0.15, 0.12, 0.15
# A network would learn a small table by heart. Noise on its inputs acts as a ridge penalty, so like
# one it fades as sqrt(columns / rows), where the rows are the whole fleet's. This share of the
# noise's size is also blanked.
TABLE_NOISE, TABLE_BLANKS = 2.5, 0.15


class AugmentingSampler:
    def __init__(
        self,
        recordings: list[Recording],
        schema: Schema,
        rng: np.random.Generator,
        in_fleet: float = 0,
    ) -> None:
        """in_fleet: how many examples all of the sites have, if these are not all."""
        self._recordings, self._schema, self._rng = recordings, schema, rng
        self._choices = np.array([len(recording) for recording in recordings]) - schema.window + 1
        self._in_fleet = in_fleet or len(self)

    def __len__(self) -> int:
        """As many as the windows that a device would answer."""
        return int(((self._choices - 1) // self._schema.hop + 1).sum())

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Unrelated windows, and their labels."""
        sources = self._sources(size)
        starts = self._rng.integers(self._choices[sources])
        return self._cut(sources, starts, np.arange(size))

    def runs(self, count: int, longest: int) -> list[tuple[Tensor, Tensor]]:
        """Runs of consecutive windows, all as if from one stranger.

        If each run were varied in its own way, that would give away where the label changes.
        """
        sources, hop = self._sources(count), self._schema.hop
        choices = self._choices[sources]
        lengths = np.minimum(longest, (choices - 1) // hop + 1)
        firsts = self._rng.integers(choices - (lengths - 1) * hop)
        run = np.arange(count).repeat(lengths)
        starts = firsts[run] + hop * np.concatenate([np.arange(length) for length in lengths])
        windows, labels = self._cut(sources[run], starts, np.zeros_like(run))
        return [*zip(windows.split(lengths.tolist()), labels.split(lengths.tolist()), strict=True)]

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.standard_normal(shape, np.float32))

    def _sources(self, count: int) -> Ints:
        return self._rng.choice(len(self._choices), count, p=self._choices / self._choices.sum())

    def _cut(self, sources: Ints, starts: Ints, strangers: Ints) -> tuple[Tensor, Tensor]:
        """Windows with the same number in `strangers` are varied alike."""
        window, channels = self._schema.window, len(self._schema.channels)
        count = int(strangers[-1]) + 1
        labels = _take([self._recordings[s].labels for s in sources], starts + window // 2)
        signals = [self._recordings[source].rows for source in sources]
        if window == 1:
            rows = _take(signals, starts)
            noise = min(1, TABLE_NOISE * (channels / self._in_fleet) ** 0.5)
            kept = torch.from_numpy(self._rng.random(rows.shape) >= TABLE_BLANKS * noise)
            return (kept * (rows + noise * self.normal(*rows.shape)))[..., None], labels

        pace = np.exp(self._rng.normal(0, PACE_JITTER, (count, 1)))[strangers]
        steps = starts[:, None] + window // 2 + pace * (np.arange(window) - window // 2)
        last = self._choices[sources, None] + window - 2
        rows = _take(signals, np.clip(steps.round().astype(np.int64), 0, last))
        gain = torch.diag_embed(1 + GAIN_JITTER * self.normal(count, channels))
        blend = MIX_JITTER * (6 / channels) ** 0.5 * self.normal(count, channels, channels)
        offset = OFFSET_JITTER * self.normal(count, channels, 1)
        return (gain + blend)[strangers] @ rows.mT + offset[strangers], labels


def _take(arrays: list[Floats], places: Ints) -> Tensor:
    """From each array in turn, so that a round costs the same however much data there is."""
    return torch.from_numpy(np.array([a[at] for a, at in zip(arrays, places, strict=True)]))
