"""The inner loops: `table` takes each column through `quantiser`, `prediction` and `ranges`.

Each `code_` function both writes and reads. It takes the value to write, and returns the value
that it wrote or read, so the two directions cannot drift apart. All that the reader computes is
exact: integers, or floats that hold integers below 2^53, and at the end one IEEE product, quotient
and sum, which the writer has checked against the bound. So every processor gets the same values.

This is plain Python, which `machine` hands to numba.
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
