"""A linear map solved exactly, from products that add up across devices.

Each example is a row v = [1, features, targets]. The sum of v v' over all examples is all that
ridge regression and principal components need, so the fleet gets what pooling its data would give.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.data.schema import Schema
from hushfleet.ml.weights import Role, stored_name
from hushfleet.support.arrays import Floats, Ints

# The map's names among a model's weights. Its first outputs are the targets, and the rest are
# principal components.
WEIGHT = stored_name(Role.SOLVED, "weight")
BIAS = stored_name(Role.SOLVED, "bias")
LIMIT = 8.0  # on each value of a row, so that products fit a sum of whole numbers

_LEAST_PENALTY = 0.005
_LEAST_DEVIATION = 0.02  # added to each feature's, so that rounding in a constant one stays small
_COMPONENT_DEVIATION = 0.4  # so that few components leave [-1, 1]


def penalty(schema: Schema, features: int, examples: float) -> float:
    """Return the ridge penalty. A signal's is lighter, since augmentation does part of its work."""
    return _LEAST_PENALTY + (4 if schema.is_table else 0.1) * features / max(examples, 1)


def products(rows: Floats, shares: Floats) -> Floats:
    """Return the sum of v v' over [example, value], with each example counting by its share."""
    bounded = np.nan_to_num(rows.astype(np.float64)).clip(-LIMIT, LIMIT)
    scaled = np.c_[np.ones(len(rows)), bounded] * np.sqrt(shares)[:, None]
    return np.asarray(scaled.T @ scaled)


def packed(matrix: Floats, devices: int) -> Ints:
    """Return products whose shares add up to at most 1 as whole numbers, each pair once."""
    unit = (2**31 // devices - 2) / LIMIT**2
    return np.asarray(np.rint(unit * matrix[np.triu_indices(len(matrix))]), np.int64)


def unpacked(summed: Ints) -> Floats:
    """Undo `packed`, up to a factor, which the first entry gives."""
    size = int((2 * len(summed)) ** 0.5)
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = summed
    return matrix + np.triu(matrix, 1).T


@dataclass(frozen=True)
class Solution:
    weight: Floats  # [output, feature]
    bias: Floats
    mean: Floats  # of the features
    loadings: Floats  # [feature, component], which rebuild the features from the components

    @classmethod
    def of(cls, matrix: Floats, shape: tuple[int, ...], penalty: float) -> Self:
        """Solve for a weight of this shape. The ridge penalty is on standardised features."""
        outputs, features = shape
        mean = matrix[0, 1:] / matrix[0, 0]
        covariance = matrix[1:, 1:] / matrix[0, 0] - np.outer(mean, mean)
        deviation = np.sqrt(covariance.diagonal()[:features].clip(min=0)) + _LEAST_DEVIATION
        standardised = covariance[:features] / deviation[:, None]
        variances, axes = np.linalg.eigh(standardised[:, :features] / deviation)
        variances = variances[::-1].clip(min=0) + penalty
        # An axis and its opposite are equally right, and all devices must take the same.
        axes = axes[:, ::-1] * np.where(np.arange(1, features + 1) @ axes[:, ::-1] < 0, -1, 1)

        regression = axes / variances @ (axes.T @ standardised[:, features:])
        components = outputs - regression.shape[1]
        gains = _COMPONENT_DEVIATION / np.sqrt(variances[:components])
        weight = np.c_[regression, axes[:, :components] * gains].T / deviation
        return cls(
            weight=weight,
            bias=np.r_[mean[features:], np.zeros(components)] - weight @ mean[:features],
            mean=mean[:features],
            loadings=axes[:, :components] / gains * deviation[:, None],
        )

    def as_weights(self) -> dict[str, Floats]:
        named = {WEIGHT: self.weight, BIAS: self.bias}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in named.items()}

    def errors(self, matrix: Floats) -> tuple[float, float]:
        """Return the mean squared errors on other products: of the targets, and of the features."""
        features = len(self.mean)
        targets = len(matrix) - 1 - features
        # Each output, and each error, is a linear function of a row v.
        outputs = np.c_[self.bias, self.weight, np.zeros((len(self.bias), targets))]
        values = np.eye(len(matrix))[1:]
        rebuilt = self.loadings @ outputs[targets:]
        rebuilt[:, 0] += self.mean
        misses = outputs[:targets] - values[features:], rebuilt - values[:features]
        of_targets, of_features = (np.sum(miss @ matrix * miss) / matrix[0, 0] for miss in misses)
        return float(of_targets), float(of_features)
