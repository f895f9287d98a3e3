"""Arrays inside documents."""

import math
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

Kind = Literal["u1", "<i2", "<i4", "<f4"]


class StoredArray(msgspec.Struct, frozen=True, array_like=True):
    kind: Kind
    shape: tuple[int, ...]
    data: bytes

    def __post_init__(self) -> None:
        if math.prod(self.shape) * int(self.kind[-1]) != len(self.data) or min(self.shape) < 0:
            raise ValueError("an array does not have its declared size")

    @classmethod
    def of(cls, values: ArrayLike, kind: Kind) -> Self:
        """Store the values as this type. A type of integer rounds them, and saturates."""
        array = np.asarray(values)
        if kind != "<f4":
            array = np.rint(array).clip(np.iinfo(kind).min, np.iinfo(kind).max)
        return cls(kind, array.shape, array.astype(kind).tobytes())

    def array(self, kind: type[np.generic] = np.float64) -> NDArray[Any]:
        return np.frombuffer(self.data, self.kind).reshape(self.shape).astype(kind)
