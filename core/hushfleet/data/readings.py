"""Readings that a program passes in, as an array or a data frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hushfleet.data.names import find_columns
from hushfleet.data.notation import Missing
from hushfleet.data.options import ReadOptions
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError


def as_rows(readings: Any, channels: Sequence[str]) -> Floats:
    """Return [row, channel], with NaN for a missing reading.

    A frame's columns are matched by name. Anything else has the channels in their order.
    """
    if hasattr(readings, "columns"):
        columns = {str(column): column for column in readings.columns}
        readings = readings[[columns[name] for name in find_columns(channels, columns)]].to_numpy()
    try:
        given = np.asarray(readings)
        if given.dtype.kind not in "biufO":
            raise TypeError
        rows = given.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError("readings are real numbers, in rows of one length") from None
    if np.ma.isMaskedArray(readings):
        rows[np.ma.getmaskarray(readings)] = np.nan
    if rows.ndim == 1 and (len(channels) in (1, len(rows)) or not len(rows)):
        rows = rows.reshape(-1, len(channels))
    if rows.ndim != 2 or rows.shape[1] != len(channels):
        raise InputError(
            f"the readings have shape {given.shape}, and each row needs {len(channels)} values: "
            f"{', '.join(channels)}"
        )
    return np.where(np.isinf(rows), np.nan, rows)


def blank_missing(rows: Floats, channels: Sequence[str], options: ReadOptions) -> None:
    """Put NaN, in place, for each number that the options declare missing, such as -200."""
    if options.missing:
        for column, name in zip(rows.T, channels, strict=True):
            column[np.isin(column, list(Missing.of(options, name).numbers))] = np.nan
