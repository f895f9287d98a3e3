"""A module's last step that needs no weights, and so is applied after decrypting."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet.support.formats import Versioned

FinishName = Literal["sigmoid", "softmax", "logsoftmax", "argmax"]


class Finish(Versioned, frozen=True):
    name: FinishName
    axis: Annotated[int, msgspec.Meta(ge=0)] = 0  # of [row, ...], for all but a sigmoid
    keeps_axis: bool = False  # for an argmax

    @property
    def gain(self) -> float:
        """The most that it multiplies the largest error by, or 1 if that is less."""
        return 2 if self.name == "logsoftmax" else 1

    def __call__(self, scores: Floats) -> Floats:
        if self.name == "sigmoid":
            return np.asarray((1 + np.tanh(scores / 2)) / 2)
        if self.name == "argmax":
            return np.asarray(scores.argmax(self.axis, keepdims=self.keeps_axis))
        shifted = scores - scores.max(self.axis, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        return np.asarray(logs if self.name == "logsoftmax" else np.exp(logs))
