"""Names for the kinds of NumPy array that recur."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Words = NDArray[np.uint64]
Arrays = dict[str, NDArray[Any]]  # by name
