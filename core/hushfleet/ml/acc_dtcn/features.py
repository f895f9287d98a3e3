"""Summary features of a window: levels, spreads, spectra, and how its channels move together.

None depends on where in its cycle a signal is when the window starts. A table's features are its
cells.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hushfleet.data.schema import Schema
from hushfleet.ml import least_squares, vectors
from hushfleet.ml.weights import Role, stored_name
from hushfleet.support.arrays import Floats, Ints

RANDOM = stored_name(Role.FIXED, "random")
SHARES = stored_name(Role.FIXED, "shares")
# In the fleet's deviations, squared. Below these a signal is at rest, and its noise says nothing.
VARIANCE_FLOOR = 4e-4
POWER_FLOOR = 8e-3
SKEW_SCALE = 0.5
# The devices sum each feature's product with every other, so there are at most this many.
MAX_FEATURES = 1024
# Of those, this many are ReLUs of random mixtures of the rest, which let a linear map bend.
MAX_RANDOM = 256
_MOST_BANDS = 12
_LONGEST_FRAME = 256  # a longer window's spectrum is the mean of its frames' (Welch 1967)
_MOST_PAIRED = 64  # with more signals than this, there is no room for pairs
# For the level, two deviations, two extremes and the skew: what brings each to about unit size.
_GAINS = [1, 1, 1, 0.5, 0.5, 2]
_LOG_GAIN, _LOG_OFFSET = 0.25, 0.5


@dataclass(frozen=True)
class Layout:
    """The constants of one schema's features. A signal is a channel, or a vector's length.

    The features are taken from a table with a row for each signal. It has the signal's own
    measures, its correlation with each signal, and then how far it leads each.
    """

    window: int
    vectors: Floats  # [vector, channel]: 1 at each of its axes
    waves: Floats  # [step of a frame, cosine and sine of each frequency]
    bands: Floats  # [cosine and sine of each frequency, band]
    has_pairs: bool
    places: Ints  # of the features in the flattened table
    gains: Floats
    offsets: Floats

    @classmethod
    def of(cls, schema: Schema) -> Self:
        axes = vectors.find(schema.channels)
        signals = len(schema.channels) + len(axes)
        waves, bands = _spectrum(min(schema.window, _LONGEST_FRAME))
        logs = 2 + bands.shape[1]
        has_pairs = signals <= _MOST_PAIRED
        paired = signals * has_pairs
        of_pairs = np.repeat([2, 1], paired) / schema.window
        gains = np.r_[_GAINS, [_LOG_GAIN] * logs, of_pairs]
        offsets = np.r_[[0] * len(_GAINS), [_LOG_OFFSET] * logs, [0] * 2 * paired]
        places = _places(signals, own=len(_GAINS) + logs, paired=paired)
        return cls(
            window=schema.window,
            vectors=np.eye(len(schema.channels), dtype=np.float32)[axes].sum(1),
            waves=waves,
            bands=bands,
            has_pairs=has_pairs,
            places=places,
            gains=gains[places % len(gains)].astype(np.float32),
            offsets=offsets[places % len(gains)].astype(np.float32),
        )

    @property
    def frame(self) -> int:
        return len(self.waves)

    @property
    def frames(self) -> int:
        return self.window // self.frame


@functools.cache
def _spectrum(frame: int) -> tuple[Floats, Floats]:
    """Return the waves of a Fourier transform, and the bands that average their squares."""
    frequencies = np.arange(1, frame // 2 + 1)
    angles = 2 * np.pi * np.outer(np.arange(frame), frequencies) / frame
    edges = np.unique(np.geomspace(1, len(frequencies) + 1, _MOST_BANDS + 1).round())
    inside = (edges[:-1] <= frequencies[:, None]) & (frequencies[:, None] < edges[1:])
    bands = np.tile(inside / inside.sum(0) / frame, (2, 1))
    return np.c_[np.cos(angles), np.sin(angles)].astype(np.float32), bands.astype(np.float32)


def _places(signals: int, own: int, paired: int) -> Ints:
    """Choose from the table: each measure of every signal, and then pairs, neighbours first."""
    table = np.arange(signals * (own + 2 * paired)).reshape(signals, -1)
    first, second = np.triu_indices(paired, 1)
    pairs = np.c_[table[first, own + second], table[first, own + paired + second]]
    nearest = np.argsort(second - first, kind="stable")
    ordered = np.r_[table[:, :own].T.ravel(), pairs[nearest].ravel()]
    return np.asarray(ordered[: MAX_FEATURES - MAX_RANDOM // 2], np.int64)


class Features(nn.Module):
    """[window, channel, step] -> [window, feature]. Nothing in it is trained."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._layout = None if schema.is_table else Layout.of(schema)
        self.width = len(schema.channels)
        if self._layout:
            chosen = len(self._layout.places)
            bent = min(MAX_RANDOM, chosen, MAX_FEATURES - chosen)
            self.register_buffer(RANDOM, torch.randn(chosen, bent) / chosen**0.5)
            self.width = chosen + bent

    def forward(self, windows: Tensor) -> Tensor:
        if not (layout := self._layout):
            return windows.flatten(1)
        chosen = _table(windows, layout).flatten(1)[:, layout.places]
        chosen = chosen * torch.from_numpy(layout.gains) + torch.from_numpy(layout.offsets)
        bent = (chosen @ self.get_buffer(RANDOM)).relu()
        return torch.cat([chosen, bent], 1).clamp(-least_squares.LIMIT, least_squares.LIMIT)


def _table(x: Tensor, layout: Layout) -> Tensor:
    """Return [window, signal, measure], as `Layout` describes it."""
    if layout.vectors.size:  # how far a vector is from its mean does not depend on how it is turned
        squares = (x - x.mean(2, keepdim=True)).square()
        x = torch.cat([x, (torch.from_numpy(layout.vectors) @ squares).sqrt()], 1)
    level = x.mean(2, keepdim=True)
    centred = x - level
    changes = x.diff()
    variances = [each.square().mean(2, True) + VARIANCE_FLOOR for each in (centred, changes)]
    deviations = [variance.sqrt() for variance in variances]
    z = centred / deviations[0]

    frames = centred[..., -layout.frames * layout.frame :].unflatten(2, (-1, layout.frame))
    power = (frames @ torch.from_numpy(layout.waves)).square().mean(2)
    bands = power @ torch.from_numpy(layout.bands) + POWER_FLOOR
    logs = torch.cat([*variances, bands], 2).log()
    skew = (SKEW_SCALE * (z * z * z).mean(2, True)).tanh()
    parts = [level, *deviations, x.amin(2, True), x.amax(2, True), skew, logs]
    if layout.has_pairs:
        leads = z[..., 1:] @ (changes / deviations[1]).mT
        parts += [z @ z.mT, leads - leads.mT]
    return torch.cat(parts, 2)
