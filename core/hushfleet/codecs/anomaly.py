"""Anomaly detection with no labels, from a few hundred rows of normal running.

A window is reconstructed in two parts, and its score is the worse of their errors.

- Its shape, the window less each channel's level, goes through a linear autoencoder.
- Its levels are reconstructed from a baseline that follows slow drift. A smooth channel, such as a
  temperature, wanders far beyond what a short recording shows, so most of its level passes through
  as a latent. A channel that is noise around a set point must stay near it.
"""

from typing import Annotated, Self

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from hushfleet.codecs.autoencoders import fit_linear
from hushfleet.codecs.stored import StoredArray
from hushfleet.support.arrays import Bools, Floats
from hushfleet.support.errors import InputError
from hushfleet.support.formats import Document

WINDOW = 16
MAX_WIDTH = 4096  # channels times window
_SIGMAS = 5.8  # a level's error that raises an alert, in deviations of the mean of white noise
_MARGIN = 2.0  # the same for a shape, as a multiple of the worst in training
_CLEARS = 0.7  # an alert ends below this share of the threshold
_DRIFT = 0.01  # the share of a quiet channel's error that its baseline takes up in a row
_TRAINING_WINDOWS = 2**14
_BATCH = 1024
_FURTHEST = 1e9  # deviations, so that no square overflows


class Detector(Document, frozen=True):
    """What normal running looks like, and how far a window may differ from it."""

    KIND = "anomaly detector"

    window: Annotated[int, msgspec.Meta(ge=1)]
    mean: tuple[float, ...]
    deviation: tuple[float, ...] = msgspec.field(name="spread")
    basis: StoredArray  # [channel and step, latent]
    shape_limit: tuple[float, ...]
    level_limit: tuple[float, ...]
    drift: float = _DRIFT

    def __post_init__(self) -> None:
        sizes = set(map(len, (self.mean, self.deviation, self.shape_limit, self.level_limit)))
        if len(sizes) > 1 or self.basis.shape[:-1] != (len(self.mean) * self.window,):
            raise ValueError("its parts do not fit together")

    @classmethod
    def fit(cls, normal: ArrayLike, window: int = WINDOW) -> Self:
        """Learn from [row, channel]. A missing reading counts as the mean.

        With a window of 1 the rows are a table's, which have no shape and do not drift.
        """
        rows = np.ma.masked_invalid(np.asarray(normal, np.float64))
        if rows.ndim != 2 or window < 1 or not 0 < rows.shape[1] * window <= MAX_WIDTH:
            raise InputError(
                f"a detector takes [row, channel], and up to {MAX_WIDTH:,} in a window"
            )
        if len(rows) < 8 * window:
            raise InputError(f"a detector needs {8 * window} normal rows, not {len(rows)}")
        mean = rows.mean(0).filled(0)
        deviation = rows.std(0).filled(0)
        deviation = np.maximum(deviation, 1e-6 * np.abs(mean) + 1e-12)
        scaled = ((rows - mean) / deviation).filled(0)
        windows = sliding_window_view(scaled, window, axis=0)[:: 1 + len(rows) // _TRAINING_WINDOWS]
        centred = windows - windows.mean(2, keepdims=True)
        shapes = centred.reshape(len(windows), -1)
        [(basis, _)] = fit_linear(shapes, max(shapes.shape[1] // 8, 1)).encoder
        # The correlation of neighbouring rows tells drift from noise.
        correlation = (1 - (np.diff(scaled, axis=0) ** 2).mean(0) / 2).clip(0, 0.999)
        correlation[~scaled.any(0) | (window == 1)] = 0
        level = np.maximum(
            _SIGMAS / np.sqrt(window) / (1 - correlation**2) ** 2, np.abs(windows.mean(2)).max(0)
        )
        shape = _MARGIN * np.maximum(_shape_errors(centred, basis).max(0), 1e-3)
        return cls(
            window=window,
            mean=tuple(mean.tolist()),
            deviation=tuple(deviation.tolist()),
            basis=StoredArray.of(basis, "<f4"),
            shape_limit=tuple(shape.tolist()),
            level_limit=tuple(level.tolist()),
            drift=_DRIFT if window > 1 else 0,
        )


class Monitor:
    """Scores a stream, the same however it is cut up. An alert begins above the threshold."""

    def __init__(self, detector: Detector, threshold: float = 1) -> None:
        self._threshold = threshold
        self._detector = detector
        self._mean = np.array(detector.mean)[:, None]
        self._deviation = np.array(detector.deviation)[:, None]
        self._shape_limit = np.array(detector.shape_limit)
        self._level_limit = np.array(detector.level_limit)
        self._basis = detector.basis.array()
        self._recent = np.zeros((0, len(detector.mean)))
        self._baseline = np.zeros(len(detector.mean))
        self._alert = False

    def feed(self, rows: ArrayLike) -> tuple[Floats, Bools]:
        """Return each row's score and alert. Scores are 0 until a window is full."""
        values = np.asarray(rows, np.float64)
        detector = self._detector
        if values.ndim != 2 or values.shape[1] != len(detector.mean):
            raise InputError(f"the detector takes rows of {len(detector.mean)} channels")
        scores = np.zeros(len(values))
        alerts = np.zeros(len(values), bool)
        for start in range(0, len(values), _BATCH):
            batch = values[start : start + _BATCH]
            joined = np.concatenate([self._recent, np.where(np.isnan(batch), detector.mean, batch)])
            self._recent = joined[max(0, len(joined) + 1 - detector.window) :]
            if len(joined) < detector.window:
                continue
            windows = sliding_window_view(joined, detector.window, axis=0)
            errors, alerting = self.assess(windows[:, None], rows_apart=1)
            ends = slice(start + len(batch) - len(windows), start + len(batch))
            scores[ends] = errors.max(axis=1)
            alerts[ends] = alerting.any(axis=1)
        return scores, alerts

    def assess(
        self, groups: Floats, *, rows_apart: int, ignored: Bools | None = None
    ) -> tuple[Floats, Bools]:
        """Score consecutive groups of windows, given as [group, window, channel, step].

        Return, as [group, channel], the worst error over its limit, and which channels are behind
        an alert. A channel that `ignored` marks has no error.
        """
        with np.errstate(over="ignore"):
            scaled = (groups - self._mean) / self._deviation
        if not np.abs(scaled).max() <= _FURTHEST:  # a NaN fails this too
            scaled = scaled.clip(-_FURTHEST, _FURTHEST)
            # A blank takes its window's level, and so adds no shape.
            levels = np.ma.masked_invalid(scaled).mean(axis=-1, keepdims=True).filled(0)
            scaled = np.where(np.isnan(scaled), levels, scaled)
        if ignored is not None:  # or the autoencoder would spread its fault over the others
            scaled = np.where(ignored[:, None, :, None], 0, scaled)
        levels = _means(scaled)
        shapes = _shape_errors(scaled - levels[..., None], self._basis).max(axis=1)
        level_errors = self._level_errors(levels, rows_apart, ignored)
        errors = np.maximum(shapes / self._shape_limit, level_errors)
        if ignored is not None:
            errors[ignored] = 0
        return errors, self._alerting(errors)

    def _level_errors(self, levels: Floats, rows_apart: int, ignored: Bools | None) -> Floats:
        """[group, window, channel] -> [group, channel]. The baseline follows quiet channels."""
        if not self._detector.drift:
            return np.asarray(np.abs(levels).max(axis=1) / self._level_limit)
        taken_up = 1 - (1 - self._detector.drift) ** rows_apart
        errors = np.empty((len(levels), len(self._baseline)))
        for index, group in enumerate(levels):
            offsets = group - self._baseline
            errors[index] = np.abs(offsets).max(axis=0) / self._level_limit
            quiet = errors[index] < _CLEARS * self._threshold
            if ignored is not None:
                quiet &= ~ignored[index]
            self._baseline += taken_up * offsets[-1] * quiet
        return errors

    def _alerting(self, errors: Floats) -> Bools:
        """Mark the channels that keep an alert up, in the groups where one is up."""
        clears = _CLEARS * self._threshold
        if not self._alert and errors.max() <= self._threshold:
            return np.zeros(errors.shape, bool)
        alerts = []
        for score in errors.max(axis=1).tolist():
            self._alert = score > (clears if self._alert else self._threshold)
            alerts.append([self._alert])
        return np.asarray((errors > clears) & alerts)


def _shape_errors(centred: Floats, basis: Floats) -> Floats:
    """[..., channel, step] -> [..., channel], as root mean squares."""
    errors = centred
    if basis.size:
        shapes = centred.reshape(-1, len(basis))
        errors = (shapes - shapes @ basis @ basis.T).reshape(centred.shape)
    return np.asarray(np.sqrt(np.einsum("...s,...s->...", errors, errors) / errors.shape[-1]))


def _means(windows: Floats) -> Floats:
    """Average the last axis. For so short a one, `mean` takes several times as long."""
    return np.asarray(np.einsum("...s->...", windows) / windows.shape[-1])
