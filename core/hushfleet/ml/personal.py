"""A personal last layer: the fleet's, plus a correction fitted to one device's own labels.

It needs NumPy alone. The latent does not change, so the cloud's models still read it.
"""

from dataclasses import dataclass

import numpy as np

from hushfleet.ml.cloud_arrays import FADE
from hushfleet.ml.tasks import Labels
from hushfleet.support.arrays import Bools, Floats, Ints

FOLDS = 4
FEWEST_WINDOWS = 2 * FOLDS
# The correction's squared size counts as this many windows' loss, which holds it near the fleet's.
PENALTY = 0.1
_STEPS = 300


@dataclass(frozen=True)
class Examples:
    """A device's labelled windows in order of time, with what the fleet's model made of them."""

    latents: Floats
    scores: Floats
    labels: Labels  # class numbers, or scaled values

    def __getitem__(self, chosen: Bools) -> "Examples":
        return Examples(self.latents[chosen], self.scores[chosen], self.labels[chosen])

    @property
    def are_values(self) -> bool:
        return self.labels.dtype.kind == "f"

    def error(self, scores: Floats) -> float:
        """Return the share of wrong classes, or the root mean square error of values."""
        if self.are_values:
            return float(np.sqrt(np.mean((scores[:, 0] - self.labels) ** 2)))
        return float(np.mean(scores.argmax(1) != self.labels))


@dataclass(frozen=True)
class Refit:
    correction: Floats  # [latent and then a constant, output]
    # On windows that the correction was not fitted to.
    fleet_error: float
    personal_error: float

    @property
    def is_better(self) -> bool:
        return self.personal_error < self.fleet_error


class PersonalHead:
    """Gives one stream's personal scores.

    Readers get these in place of the cloud stage's. So for the classes of a signal it `smooths`
    them over time, as that stage does.
    """

    def __init__(self, correction: Floats, *, smooths: bool) -> None:
        self._correction = correction
        self._smooths = smooths
        self._last: Floats | None = None

    def __call__(
        self, scores: Floats, latents: Floats, trusted: Bools, *, continues: bool
    ) -> Floats:
        scores = corrected(scores, latents, self._correction)
        last = self._last if continues else None
        for row, is_trusted in zip(scores, trusted, strict=True) if self._smooths else ():
            if last is not None:
                row += FADE * (last - row)
            last = row if is_trusted else None
        self._last = last
        return scores


def corrected(scores: Floats, latents: Floats, correction: Floats) -> Floats:
    return np.asarray(scores + latents @ correction[:-1] + correction[-1], scores.dtype)


def refit(examples: Examples, *, overlapping: bool) -> Refit:
    """Fit a correction to all of the examples, and cross-validate the fitting.

    If consecutive windows share readings, those beside a fold are left out of its fit.
    """
    folds = _folds(examples)
    held_out = examples.scores.copy()
    for fold in range(FOLDS):
        held = folds == fold
        near = np.convolve(held, [1, 1, 1], "same") > 0 if overlapping else held
        correction = _fit(examples[~near])
        held_out[held] = corrected(examples.scores[held], examples.latents[held], correction)
    return Refit(_fit(examples), examples.error(examples.scores), examples.error(held_out))


def _folds(examples: Examples) -> Ints:
    """Cut each class's windows into consecutive parts, since neighbours are much alike."""
    classes = np.zeros(len(examples.labels)) if examples.are_values else examples.labels
    folds = np.zeros(len(classes), np.int64)
    for label in np.unique(classes):
        places = np.flatnonzero(classes == label)
        folds[places] = np.arange(len(places)) * FOLDS // len(places)
    return folds


def _fit(examples: Examples) -> Floats:
    """Return the correction of least penalised loss: squared error, or cross-entropy."""
    inputs = np.c_[examples.latents, np.ones(len(examples.latents))]
    gram = inputs.T @ inputs
    ridge = PENALTY * np.eye(len(gram))
    if examples.are_values:
        misses = examples.labels[:, None] - examples.scores
        return np.asarray(np.linalg.solve(gram + ridge, inputs.T @ misses))

    # A class with no example here is left as it is, or its absence would count against it.
    present, labels = np.unique(examples.labels, return_inverse=True)
    correction = np.zeros((len(gram), examples.scores.shape[1]))
    if len(present) < 2:
        return correction
    truth = np.eye(len(present))[labels]
    # Half of the Gram matrix bounds the loss's curvature (Böhning 1992), so each step descends.
    inverse_curvature = np.linalg.inv(gram / 2 + ridge)
    found = np.zeros((len(gram), len(present)))
    for _ in range(_STEPS):
        scores = examples.scores[:, present] + inputs @ found
        odds = np.exp(scores - scores.max(1, keepdims=True))
        gradient = inputs.T @ (odds / odds.sum(1, keepdims=True) - truth) + PENALTY * found
        found -= inverse_curvature @ gradient
    correction[:, present] = found
    return correction
