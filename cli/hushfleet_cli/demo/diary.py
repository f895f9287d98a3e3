"""Giving a test site's recordings real times, as sessions over the last week.

The recordings are shuffled, so any times of their own would put the answers in disorder.
"""

from collections.abc import Sequence
from datetime import datetime, time, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Schema
from hushfleet.support import files

TIME_COLUMN = "time"
_SESSIONS = (6, 9), (5, 18), (3, 10), (2, 17), (0, 9)  # how many days ago, and the local hour
_PAUSE_S = 20  # between recordings, or four windows if that is longer


def write(
    recordings: Sequence[Recording], schema: Schema, rate: float, folder: Path, now: datetime
) -> list[Path]:
    """Write each recording once, with no labels and at `rate` rows a second. Return the files."""
    paths: list[Path] = []
    for recording, start in zip(recordings, _starts(recordings, schema, rate, now), strict=True):
        microseconds = np.rint(1e6 * (start + np.arange(len(recording)) / rate)).astype(np.int64)
        times = pl.Series(TIME_COLUMN, microseconds).cast(pl.Datetime("us", "UTC"))
        frame = pl.DataFrame(recording.rows, schema.channels, orient="row", nan_to_null=True)
        paths.append(folder / f"{len(paths):04}.parquet")
        with files.drafted(paths[-1]) as draft:
            frame.with_columns(times).write_parquet(draft)
    return paths


def _starts(
    recordings: Sequence[Recording], schema: Schema, rate: float, now: datetime
) -> list[float]:
    """Return when each recording begins. Long ones push the rest on, and none ends after now."""
    pause_s = max(_PAUSE_S, 4 * schema.window / rate)
    starts = []
    free_from = 0.0
    for count, recording in enumerate(recordings, 1):
        days_ago, hour = _SESSIONS[(count * len(_SESSIONS) - 1) // len(recordings)]
        planned = datetime.combine(now.date() - timedelta(days_ago), time(hour), now.tzinfo)
        starts.append(max(min(planned, now - timedelta(hours=1)).timestamp(), free_from))
        free_from = starts[-1] + len(recording) / rate + pause_s
    overrun = max(0, free_from - now.timestamp())
    return [start - overrun for start in starts]
