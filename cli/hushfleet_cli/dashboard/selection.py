"""The part of a history that one page shows, with all that its panels share."""

import functools
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl

from hushfleet.support.errors import InputError
from hushfleet_cli.dashboard.history import History, Lane
from hushfleet_cli.dashboard.period import Period
from hushfleet_reader import episodes
from hushfleet_reader.answers import TIME
from hushfleet_reader.episodes import Coverage

# Windows on each side of the period, so that its edges are smoothed as they are in any other.
_MARGIN = 64
SECONDS = (pl.col("end") - pl.col("start")).dt.total_microseconds() / 1e6


@dataclass(frozen=True)
class Selection:
    history: History
    period: Period
    lane: Lane
    zone: ZoneInfo
    now: datetime  # until when an alert that is not cleared has lasted

    @functools.cached_property
    def windows(self) -> pl.DataFrame:
        return self.history.between(self.period.start, self.period.end)

    @functools.cached_property
    def with_margin(self) -> pl.DataFrame:
        return self.history.between(self.period.start, self.period.end, margin=_MARGIN)

    @functools.cached_property
    def coverage(self) -> Coverage:
        """Of `with_margin`."""
        return Coverage.of(self.with_margin, self.history.releases.__getitem__)

    @functools.cached_property
    def episodes(self) -> pl.DataFrame | None:
        """The lane's episodes, or None if its answers here are not classes."""
        if (classes := self.lane.answers(self.with_margin, "class")) is None:
            return None
        return self._clipped(self.coverage.episodes(classes))

    @functools.cached_property
    def values(self) -> pl.Series | None:
        """The lane's answer for each of `windows`, if those are numbers."""
        return self.lane.answers(self.windows, "value")

    @functools.cached_property
    def qualities(self) -> pl.DataFrame:
        """The runs of one quality."""
        return self._clipped(self.coverage.runs(self.with_margin["quality"]))

    @functools.cached_property
    def alerts(self) -> pl.DataFrame:
        """The alerts that were raised for any part of the period, at their whole lengths."""
        until = pl.max_horizontal("start", pl.lit(self.now).cast(TIME))
        lasting = self.history.alerts().with_columns(
            ongoing=pl.col("end").is_null(), end=pl.col("end").fill_null(until)
        )
        return lasting.filter(pl.col("end") >= self.period.start, pl.col("start") < self.period.end)

    def seconds_in_alert(self, kind: str) -> float:
        return float(self._clipped(self.alerts.filter(kind=kind)).select(SECONDS.sum()).item())

    def minutes(self, spans: pl.DataFrame, key: str) -> pl.DataFrame:
        return episodes.minutes_by_day(self._clipped(spans), self.zone, key)

    def table(self, name: str) -> pl.DataFrame:
        """Return one of the tables that can be exported, with its times in the page's zone."""
        if name == "windows":
            frame = self.windows
        elif name == "alerts":
            cleared = pl.when(~pl.col("ongoing")).then("end")
            frame = self.alerts.with_columns(end=cleared).drop("ongoing")
        elif name == "episodes" and self.episodes is not None:
            frame = self.episodes
        elif name == "minutes" and self.episodes is not None:
            frame = self.minutes(self.episodes, "answer").with_columns(pl.col("minutes").round(3))
        else:
            raise InputError(f"this view has no {name!r} to export")
        return frame.with_columns(
            pl.col(TIME).dt.convert_time_zone(self.zone.key),
            pl.col(pl.Categorical).cast(pl.String),  # so that it is made safe for a spreadsheet
        )

    def _clipped(self, spans: pl.DataFrame) -> pl.DataFrame:
        return episodes.clipped(spans, self.period.start, self.period.end)
