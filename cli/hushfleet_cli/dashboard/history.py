"""All that is known of one device's windows and events, kept small enough to stay in memory."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from hushfleet.ml.quality import Quality
from hushfleet.release import Release
from hushfleet.report import EventKind
from hushfleet.support.arrays import Ints
from hushfleet_cli.dashboard.period import microseconds
from hushfleet_reader import episodes, events
from hushfleet_reader.answers import TIME

_QUALITY = pl.Enum([str(quality) for quality in Quality])
_WINDOWS = pl.Schema(
    {
        "time": TIME,
        "window": pl.Int64(),
        "release": pl.Int32(),
        "anomaly": pl.Float32(),
        "alert": pl.Boolean(),
        "quality": _QUALITY,
    }
)
_CALM_WINDOWS = 4  # that end an alert, as on a device


@dataclass(frozen=True)
class Lane:
    """One series of answers. Each window's is from the first of its `sources` that has one."""

    key: str
    title: str
    sources: tuple[str, ...]  # values of `by`

    def answers(self, windows: pl.DataFrame, kind: str) -> pl.Series | None:
        """Return each window's "class" or "value", or None if no window has one of that kind."""
        columns = [name for by in self.sources if (name := f"{kind}:{by}") in windows]
        found = windows.select(pl.coalesce(columns)).to_series() if columns else None
        return found if found is not None and found.count() else None


BEST = Lane("best", "Best available", ("cloud", "device"))  # as `read` gives them


@dataclass(frozen=True)
class History:
    """A row for each window, in order of time, with a column of answers from each source."""

    windows: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_WINDOWS))
    events: pl.DataFrame = field(default_factory=lambda: events.tabulate([]))
    releases: Mapping[int, Release] = field(default_factory=dict)

    def extended(
        self,
        windows: Sequence[pl.DataFrame],
        new_events: pl.DataFrame,
        releases: Mapping[int, Release],
    ) -> "History":
        """Return it with more frames from `compact`. What comes twice is kept once."""
        merged = self.windows
        if windows := [frame for frame in windows if len(frame)]:
            earliest = min(frame["time"].to_physical().to_numpy().min() for frame in windows)
            cut = int(self._times.searchsorted(earliest))
            tail = (
                pl.concat([merged[cut:], *windows], how="diagonal")
                .group_by("time", "window")
                .agg(pl.all().last(ignore_nulls=True))
                .sort("time", "window")
            )
            merged = pl.concat([merged[:cut], tail], how="diagonal").rechunk()
        every_event = pl.concat([self.events, new_events]).unique("id", maintain_order=True)
        return History(merged, every_event, {**self.releases, **releases})

    def between(self, start: datetime, end: datetime, *, margin: int = 0) -> pl.DataFrame:
        """Return the windows from `start` up to `end`, and `margin` more on each side."""
        first, last = self._times.searchsorted([microseconds(start), microseconds(end)]).tolist()
        return self.windows[max(0, first - margin) : last + margin]

    @functools.cached_property
    def _times(self) -> Ints:
        return self.windows["time"].to_physical().to_numpy()

    @property
    def lanes(self) -> list[Lane]:
        """The lanes to choose from: the best answers, and then each source's."""
        sources = {name.partition(":")[2] for name in self.windows.columns if ":" in name}
        own = [Lane(by, by[:1].upper() + by[1:], (by,)) for by in sorted(sources)]
        return [BEST, *own] if len(own) > 1 else own or [BEST]

    @property
    def class_names(self) -> list[str]:
        """Every release's classes, the newest's first. A class's place here gives its colour."""
        newest_first = (self.releases[version] for version in sorted(self.releases, reverse=True))
        names = (name for release in newest_first for name in release.job_config.data.class_names)
        return list(dict.fromkeys(names))

    def horizon(self, windows: pl.DataFrame) -> timedelta:
        """Return how far ahead the last of some windows forecasts, or zero if it does not."""
        if windows.is_empty():
            return timedelta()
        release = self.releases[windows["release"][-1]]
        schema = release.job_config.data
        if not schema.forecast:
            return timedelta()
        step_us = episodes.step_us(release, np.diff(self._times))
        return timedelta(microseconds=schema.forecast.rows * step_us / schema.hop)

    def alerts(self) -> pl.DataFrame:
        """A row for each alert, in order. Its `end` is null until it is cleared."""
        return pl.concat([paired(self.events), _of_first_form(self.windows)]).sort("start")


def compact(answers: pl.DataFrame) -> pl.DataFrame:
    """Keep what a history needs of one frame from `answers.by_source`."""
    columns = [pl.col(name).cast(dtype) for name, dtype in _WINDOWS.items()]
    if answers["answer"].count():
        is_class = answers.schema["answer"] == pl.String
        kind, dtype = ("class", pl.Categorical) if is_class else ("value", pl.Float32)
        columns.append(pl.col("answer").cast(dtype).alias(f"{kind}:{answers['by'][0]}"))
    return answers.select(columns)


def paired(one_devices_events: pl.DataFrame) -> pl.DataFrame:
    """Pair each event that raises an alert with the next of its kind, which ends it."""
    following = pl.col("time").shift(-1).over("kind")
    is_instant = pl.col("kind") == EventKind.INTERRUPTED.value
    return (
        one_devices_events.sort("time", "window", maintain_order=True)
        .with_columns(start="time", end=pl.when(is_instant).then("time").otherwise(following))
        .filter(state="raised")
        .select("start", "end", "kind", "channels")
    )


def _of_first_form(windows: pl.DataFrame) -> pl.DataFrame:
    """Return the alerts of a device of Hushfleet 0.1.0, which marks windows and sends no events."""
    marked = windows.select("time", "window", "alert", "quality").filter(
        pl.col("alert") & pl.col("quality").is_null()
    )
    begins = (pl.col("window").diff().abs() > _CALM_WINDOWS).fill_null(True)
    return (
        marked.group_by(begins.cum_sum())
        .agg(start=pl.col("time").min(), end=pl.col("time").max())
        .select(
            "start",
            "end",
            kind=pl.lit(EventKind.ANOMALY.value),
            channels=pl.lit([], pl.List(pl.String)),
        )
    )
