"""From downloaded reports to a data frame of events."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from hushfleet.report import Event
from hushfleet_reader import reports
from hushfleet_reader.answers import in_order, times, within
from hushfleet_reader.download import Download
from hushfleet_reader.sequences import Sequences

_COLUMNS = pl.Schema(
    {
        "device": pl.String(),
        "kind": pl.String(),
        "state": pl.String(),
        "channels": pl.List(pl.String),
        "window": pl.Int64(),
        "id": pl.String(),
    }
)


def by_event(download: Download, following: Sequences | None = None) -> pl.DataFrame:
    """A row for each alert that was raised or cleared."""
    events = [each for one in reports.opened(download, following) for each in one.report.events]
    return in_order(within(tabulate(events), download.query))


def tabulate(events: Sequence[Event]) -> pl.DataFrame:
    rows = [(e.device, e.kind.value, e.state, list(e.channels), e.window, e.id) for e in events]
    frame = pl.DataFrame(rows, _COLUMNS, orient="row")
    return frame.insert_column(1, times(np.array([event.time for event in events])).alias("time"))
