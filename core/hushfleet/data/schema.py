"""What a model expects of its data, and how readings become scaled windows."""

from collections.abc import Iterable
from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hushfleet.arrays import Floats

# Scaled readings stop here, in standard deviations, so that a stuck sensor cannot swamp a window.
CLIP = 8.0
DEFAULT_WINDOW = 128


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    channels: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=1024)]
    label: str
    classes: Annotated[tuple[str | int, ...], msgspec.Meta(min_length=2, max_length=256)]
    window: Annotated[int, msgspec.Meta(ge=1, le=4096)] = DEFAULT_WINDOW

    def __post_init__(self) -> None:
        for what, names in (
            ("channels and label", (*self.channels, self.label)),
            ("classes", self.class_names),
        ):
            if len({name.casefold() for name in names}) < len(names):
                raise ValueError(f"a name occurs twice in {what}")

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.classes))

    @property
    def hop(self) -> int:
        """Rows from one window to the next: windows overlap by half."""
        return max(1, self.window // 2)

    def windows(self, rows: Floats) -> Floats:
        """View [row, channel] as [window, channel, step]."""
        if len(rows) < self.window:
            return np.empty((0, rows.shape[1], self.window), rows.dtype)
        return sliding_window_view(rows, self.window, axis=0)[:: self.hop]


class Scaling(msgspec.Struct, frozen=True):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def from_moments(cls, moments: Floats) -> Self:
        count, total, squares = moments
        count = np.maximum(count, 1)
        mean = total / count
        variance = squares / count - mean**2
        varies = variance > 1e-14 * mean**2
        return cls(tuple(mean.tolist()), tuple(np.sqrt(np.where(varies, variance, 1)).tolist()))

    def apply(self, rows: Floats) -> Floats:
        """Standardise [row, channel]. A missing reading becomes the fleet's mean."""
        scaled = np.nan_to_num((rows - self.mean) / self.deviation)
        return np.asarray(scaled.clip(-CLIP, CLIP), np.float32)


def moments(recordings: Iterable[Floats]) -> Floats:
    """Each channel's count, sum and sum of squares. These add up across devices."""
    each = [[np.isfinite(r).sum(0), np.nansum(r, 0), np.nansum(r**2, 0)] for r in recordings]
    return np.asarray(np.sum(each, axis=0))
