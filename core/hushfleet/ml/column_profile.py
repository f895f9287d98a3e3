"""What one site's columns are like, and how that compares with the fleet's."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hushfleet.data.recordings import Recording, labelled
from hushfleet.data.schema import CLIP, Scaling, Schema, moments
from hushfleet.ml import glitches, magnitudes
from hushfleet.ml.magnitudes import Typical
from hushfleet.support.arrays import Arrays, Floats, Ints
from hushfleet.support.errors import IntegrityError

# A column within this ratio of the fleet's typical size counts fully toward the fleet's scaling.
NEAR_RATIO = 16
# Beyond that its weight falls as this power of the ratio. The cloud announces the typical size, and
# could place a sharp cut-off between two like devices, to leave only one of them in the sum.
FADE_POWER = 8
# Beyond this ratio a column is far from the fleet's, and is probably in other units.
FAR_RATIO = 32
# One class alone may be much quieter or livelier than a mix, so it may be this much further off.
ONE_CLASS_ALLOWANCE = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ColumnProfile:
    """A site's scaled columns, without their glitches. It stays on the device."""

    schema: Schema
    moments: Floats  # [count, sum and sum of squares; column]
    magnitudes: Floats  # of each column's readings other than zero, so that rarity is not size
    one_class: bool  # whether all of its labels are the same class

    @classmethod
    def of(cls, recordings: list[Recording], schema: Schema) -> Self:
        labels = np.concatenate([recording.labels for recording in recordings])
        summed = []
        nonzero = []
        for index in range(len(schema.scaled_columns)):
            column = labels
            if (name := _channel_behind(schema, index)) is not None:
                place = schema.channels.index(name)
                column = np.concatenate([r.rows[:, place] for r in recordings], dtype=np.float64)
            sound = column[np.isfinite(column) & ~glitches.find(column)]
            summed.append(moments([sound]))
            nonzero.append(np.count_nonzero(sound))
        each = np.array(summed, np.float64).T
        sizes = np.sqrt(each[2] / np.maximum(nonzero, 1))
        one_class = not schema.regression and len(np.unique(labels[labelled(labels)])) == 1
        return cls(schema, each, magnitudes.of(sizes), one_class)

    def votes(self) -> Ints:
        """Return the site's vote on each column's magnitude."""
        return magnitudes.votes(self.magnitudes)

    def statistics(self, typical: Typical) -> Arrays:
        """Return what the site adds to the fleet's moments, and to its count of far devices."""
        weights = np.minimum(1, NEAR_RATIO / self._ratios(typical)) ** FADE_POWER
        return {"moments": weights * self.moments, "far": np.array([self.far(typical).any()], int)}

    def far(self, typical: Typical) -> NDArray[np.bool_]:
        """Mark the columns whose size is far from the fleet's."""
        return self._ratios(typical) > FAR_RATIO

    def warn_if_far(self, typical: Typical, site: str) -> None:
        if names := np.array(self.schema.scaled_columns)[self.far(typical)].tolist():
            log.warning(
                "%s: its %s readings are far from the fleet's, so its answers may be wrong. "
                "Check the sensors and their units.",
                site,
                ", ".join(map(repr, names)),
            )

    def scaling(self, fleet_scaling: Scaling, typical: Typical, schema: Schema) -> Scaling:
        """Return the scaling that this site trains and validates with, for a model of `schema`.

        It is the fleet's, except that a far column has the site's own mean and deviation. So the
        site neither drags the model nor leaves the sums, which would expose the sites that remain.
        """
        regression = schema.regression
        columns = [self.schema.channels.index(name) for name in schema.channels]
        if regression:
            columns.append(-1)  # the label's
        mean, deviation = fleet_scaling.columns(regression=regression)
        own = Scaling.from_moments(self.moments[:, columns])
        own_mean, own_deviation = own.columns(regression=False)
        rescaled = self.far(typical)[columns]
        if self.one_class:  # it may only be at rest, and then the fleet's scaling suits it
            rescaled &= np.hypot(own_mean - mean, own_deviation) > CLIP * deviation
        scaling = Scaling.of(
            np.where(rescaled, own_mean, mean),
            np.where(rescaled, own_deviation, deviation),
            regression=regression,
        )
        return replace(scaling, rate=fleet_scaling.rate)

    def _ratios(self, typical: Typical) -> Floats:
        """Return each column's size over the fleet's or its inverse, if larger; 1 if unknown."""
        if typical and len(typical) != len(self.magnitudes):
            raise IntegrityError("the magnitudes that were sent do not fit the job")
        steps = np.abs(self.magnitudes - np.array(typical or [None], float))
        ratios = magnitudes.BASE ** np.nan_to_num(steps)
        ratios /= ONE_CLASS_ALLOWANCE if self.one_class else 1
        return np.where(self._as_declared(), 1, ratios)

    def _as_declared(self) -> NDArray[np.bool_]:
        """Mark the columns whose mean and size fit a range that the owner gave for them."""
        undeclared = np.nan, np.nan
        ranges = [self.schema.ranges.get(name, undeclared) for name in self.schema.scaled_columns]
        low, high = np.array(ranges).T
        count, total, _ = self.moments
        mean = total / np.maximum(count, 1)
        small_enough = self.magnitudes <= magnitudes.of(np.maximum(-low, high))
        return np.asarray((low <= mean) & (mean <= high) & small_enough)


def _channel_behind(schema: Schema, column: int) -> str | None:
    """Return the channel that a scaled column holds. A forecast is scaled as its channel is."""
    if column < len(schema.channels):
        return schema.channels[column]
    return schema.forecast.channel if schema.forecast else None
