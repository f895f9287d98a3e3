"""Varying training examples, so that a model holds on subjects and machines that it has not met."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushfleet.data.schema import Scaling, Schema
from hushfleet.ml import vectors
from hushfleet.support.arrays import Floats, Ints

# No two sensors sit or are calibrated alike, and no two people or machines keep the same pace.
PACE_JITTER = 0.12
GAIN_JITTER = 0.12
TURN_JITTER = 0.2  # radians about each axis
# Crosstalk between channels, and offsets. Vectors need less, since turning them does as much.
MIX_JITTER = 0.15
OFFSET_JITTER = 0.12
VECTOR_CROSSTALK = 0.4
# A turn moves a vector's mean by at most this many deviations a radian. A sensor that is bolted
# down has a mean of hundreds, which would swamp its signal.
_FURTHEST_MEAN = 2
# A network would learn a small table by heart. Noise on its inputs acts as a ridge penalty, so like
# one it fades as sqrt(columns / rows), where the rows are the whole fleet's.
TABLE_NOISE = 2.5
# A share of the inputs is also set to zero: this many times the size of the noise.
TABLE_BLANKS = 0.15


@dataclass(frozen=True)
class Setting:
    """What an augmentation may know."""

    schema: Schema
    scaling: Scaling
    examples: float  # in the whole fleet
    rng: np.random.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(shape, np.float32))


class Augmentation:
    """This one changes nothing. Windows with the same number in `subjects` are varied alike."""

    def paces(self, subjects: Ints) -> Floats:
        """Return how many rows of its recording each of a window's steps is to advance."""
        return np.ones(len(subjects))

    def vary(self, windows: Tensor, subjects: Ints) -> Tensor:
        return windows


class TableNoise(Augmentation):
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._noise = min(1, TABLE_NOISE * (len(setting.schema.channels) / setting.examples) ** 0.5)

    def vary(self, windows: Tensor, subjects: Ints) -> Tensor:
        kept = self._setting.rng.random(windows.shape) >= TABLE_BLANKS * self._noise
        noisy: Tensor = windows + self._noise * self._setting.normal(*windows.shape)
        return torch.from_numpy(kept) * noisy


class SimulatedSubjects(Augmentation):
    """Gives each subject a pace, gains, a turn of its sensors and, if asked, some crosstalk."""

    def __init__(self, setting: Setting, *, crosstalk: bool = True) -> None:
        self._setting = setting
        self._axes = torch.from_numpy(vectors.find(setting.schema.channels))
        self._crosstalk = torch.full((len(setting.schema.channels), 1), float(crosstalk))
        self._crosstalk[self._axes] *= VECTOR_CROSSTALK
        mean, deviation = map(torch.tensor, setting.scaling.columns(regression=False))
        self._means = (mean / deviation)[self._axes].clamp(-_FURTHEST_MEAN, _FURTHEST_MEAN).float()
        sizes = deviation[self._axes]
        self._ratios = (sizes[:, None, :] / sizes[:, :, None]).clamp(1 / 3, 3).float()

    def paces(self, subjects: Ints) -> Floats:
        paces = np.exp(self._setting.rng.normal(0, PACE_JITTER, int(subjects[-1]) + 1))
        return np.asarray(paces[subjects])

    def vary(self, windows: Tensor, subjects: Ints) -> Tensor:
        normal = self._setting.normal
        count = int(subjects[-1]) + 1
        channels = windows.shape[1]
        if len(self._axes):
            windows = self._turned(windows, subjects, count)
        gain = torch.diag_embed(1 + GAIN_JITTER * normal(count, channels))
        blend = MIX_JITTER * (6 / channels) ** 0.5 * normal(count, channels, channels)
        offset = OFFSET_JITTER * normal(count, channels, 1)
        mixing = gain + self._crosstalk * blend
        varied: Tensor = mixing[subjects] @ windows + (self._crosstalk * offset)[subjects]
        return varied

    def _turned(self, windows: Tensor, subjects: Ints, count: int) -> Tensor:
        """Turn all of a subject's vectors alike, about the zero of their own units."""
        random = TURN_JITTER * self._setting.normal(count, 1, 3, 3)
        turns = torch.matrix_exp((random - random.mT) / 2**0.5) * self._ratios
        means = self._means[..., None]
        turned = windows.clone()
        turned[:, self._axes] = turns[subjects] @ (windows[:, self._axes] + means) - means
        return turned
