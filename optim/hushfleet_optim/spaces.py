"""What is searched. Every algorithm moves in the cube [-1, 1]^d, and a domain gives it meaning."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError

Point = TypeVar("Point")


class Domain(Protocol[Point]):
    """A set of points to search, and its map to and from positions in the cube."""

    @property
    def dimensions(self) -> int: ...

    @property
    def size(self) -> float:
        """The number of distinct points, which is infinite if any variable is real."""

    def decode(self, positions: Floats) -> list[Point]: ...

    def encode(self, point: Point) -> Floats: ...

    def identify(self, positions: Floats) -> Sequence[Hashable]:
        """Values that are equal exactly where the positions decode to one point."""


@dataclass(frozen=True)
class Real:
    """A real number from low to high."""

    low: float
    high: float
    log: bool = False  # search evenly over orders of magnitude

    size = math.inf

    def __post_init__(self) -> None:
        if not (0 if self.log else -math.inf) < self.low < self.high < math.inf:
            raise InputError(f"{self} needs finite bounds in rising order, above 0 if log is set")

    def values(self, shares: Floats) -> list[Any]:
        """Return the values at these shares of the way from low to high."""
        if self.log:
            values = self.low * (self.high / self.low) ** shares
        else:
            values = self.low + (self.high - self.low) * shares
        return list(values.clip(self.low, self.high).tolist())

    def share(self, value: float) -> float:
        """Return how far along from low to high a value is, from 0 to 1."""
        if not self.low <= value <= self.high:
            raise InputError(f"{value!r} is outside {self}")
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Choice:
    """One of some options. Neighbours are near in the search, so keep any natural order."""

    options: Sequence[Any]

    def __post_init__(self) -> None:
        if not self.size:
            raise InputError("a variable needs at least one value")

    @property
    def size(self) -> int:
        return len(self.options)

    def values(self, shares: Floats) -> list[Any]:
        return [self.options[cell] for cell in _cells(shares, self.size).tolist()]

    def share(self, value: Any) -> float:
        if value not in self.options:
            raise InputError(f"{value!r} is not among {self.options}")
        return (self.options.index(value) + 0.5) / self.size


class Integer(Choice):
    """A whole number from low to high, both included."""

    def __init__(self, low: int, high: int) -> None:
        super().__init__(range(low, high + 1))


class Space:
    """Named variables of mixed kinds. A point is a dict."""

    def __init__(self, **variables: Real | Choice) -> None:
        if not variables:
            raise InputError("a space needs at least one variable")
        self.variables = variables
        self.dimensions = len(variables)
        self._sizes = np.array([variable.size for variable in variables.values()], float)
        self.size: float = math.prod(self._sizes.tolist())

    def decode(self, positions: Floats) -> list[dict[str, Any]]:
        shares = (positions.T + 1) / 2
        columns = [v.values(s) for v, s in zip(self.variables.values(), shares, strict=True)]
        return [dict(zip(self.variables, row, strict=True)) for row in zip(*columns, strict=True)]

    def encode(self, point: Mapping[str, Any]) -> Floats:
        if point.keys() != self.variables.keys():
            raise InputError(f"a point needs exactly these variables: {', '.join(self.variables)}")
        return np.array([2 * v.share(point[name]) - 1 for name, v in self.variables.items()])

    def identify(self, positions: Floats) -> list[bytes]:
        counted = np.isfinite(self._sizes)
        cells = _cells((positions + 1) / 2, np.where(counted, self._sizes, 1))
        return [row.tobytes() for row in np.where(counted, cells, positions)]


class Box:
    """Real arrays between two bounds, which broadcast to the shape of a point."""

    size = math.inf

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: int | tuple[int, ...] = ()) -> None:
        try:
            low, high, _ = np.broadcast_arrays(low, high, np.empty(shape))
        except ValueError:
            raise InputError(f"the bounds of a box do not fit the shape {shape}") from None
        self.low = low.astype(float)
        self.high = high.astype(float)
        if not (low.size and np.isfinite([low, high]).all() and (low <= high).all()):
            raise InputError("a box needs finite bounds, with low at most high")
        self.dimensions = low.size
        self._centre, self._radius = (self.high + self.low) / 2, (self.high - self.low) / 2

    def decode(self, positions: Floats) -> list[Floats]:
        points = self._centre + self._radius * positions.reshape(-1, *self.low.shape)
        return list(points.clip(self.low, self.high))

    def encode(self, point: Floats) -> Floats:
        if np.shape(point) != self.low.shape or not np.isfinite(point).all():
            raise InputError(f"a point must be finite, with the shape {self.low.shape}")
        return np.ravel((point - self._centre) / np.where(self._radius, self._radius, 1))

    def identify(self, positions: Floats) -> list[bytes]:
        return [row.tobytes() for row in positions]


def _cells(shares: Floats, count: int | Floats) -> Any:
    """Cut [0, 1] into equal cells, so that the two ends are as likely as any other value."""
    return np.minimum(shares * count, count - 1).astype(np.int64)
