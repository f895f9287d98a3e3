"""The tracks of a device's timeline. Each is a row of spans, or a chart of lines."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import polars as pl

from hushfleet_cli.dashboard import series, wording
from hushfleet_cli.dashboard.archive import Archive
from hushfleet_cli.dashboard.period import Period
from hushfleet_cli.dashboard.selection import SECONDS, Selection
from hushfleet_cli.dashboard.series import Points, Series

NO_ANSWER = "No answer"
LONGEST_SIGNAL_S = 27 * 3600  # a day, with room for a change of the clocks and for margins
_COLOURS = 10  # c0 to c9, in the style sheet
_ALERT_SCORE = 1  # above which an anomaly is raised


@dataclass(frozen=True)
class Line:
    name: str  # for a legend, if its chart has others
    colour: str
    points: Points


@dataclass(frozen=True)
class Track:
    group: str
    title: str
    colour: str
    summary: str = ""
    spans: list[list[float]] | None = None
    lines: list[Line] = field(default_factory=list)
    threshold: float | None = None  # a chart that has one is on a logarithmic scale
    tall: bool = False


def class_colour(selection: Selection, name: str | None) -> str:
    names = selection.history.class_names
    return f"c{names.index(name) % _COLOURS}" if name in names else "off"


def tracks(selection: Selection, archive: Archive, pixels: int) -> list[Track]:
    pixel_s = selection.period.seconds / pixels
    signal = _signal(selection, archive, pixels)
    return [
        *_classes(selection, pixel_s),
        *_values(selection, signal, pixels),
        *_health(selection, pixels, pixel_s),
        *(Track("Signal", name, "signal", lines=[line]) for name, line in signal.items()),
    ]


def _classes(selection: Selection, pixel_s: float) -> Iterator[Track]:
    """Give each class a row of its own, where no other can hide a short episode."""
    if selection.episodes is None:
        return
    found = {key[0]: own for key, own in selection.episodes.group_by("answer")}
    for name in [*selection.history.class_names, None]:
        if (own := found.get(name)) is not None:
            yield Track(
                group="Answers",
                title=NO_ANSWER if name is None else name,
                colour=class_colour(selection, name),
                summary=wording.duration(own.select(SECONDS.sum()).item()),
                spans=series.spans(own, pixel_s),
            )


def _values(selection: Selection, signal: dict[str, Line], pixels: int) -> Iterator[Track]:
    """Draw a regression. A forecast stands at the time that it is for, beside what then came."""
    history, period = selection.history, selection.period
    ahead = history.horizon(selection.with_margin)
    if ahead:
        selection = replace(selection, period=Period(period.start - ahead, period.end - ahead))
    values = selection.lane.answers(selection.with_margin, "value")
    if values is None or selection.values is None:
        return
    schema = history.releases[selection.windows["release"][-1]].job_config.data
    seconds, lows, highs = _points(selection, values, pixels)
    points = [[second + ahead.total_seconds() for second in seconds], lows, highs]
    if not schema.forecast:
        yield Track("Answers", schema.label, "c0", lines=[Line("", "c0", points)], tall=True)
        return
    lines = [Line("forecast", "c1", points)]
    if measured := signal.get(schema.forecast.channel):
        lines.insert(0, replace(measured, name="measured"))
    summary = f"{wording.duration(ahead.total_seconds())} ahead"
    yield Track("Forecast", schema.forecast.channel, "c1", summary, lines=lines, tall=True)


def _health(selection: Selection, pixels: int, pixel_s: float) -> Iterator[Track]:
    scores = selection.with_margin["anomaly"]
    has_answers = selection.episodes is not None or selection.values is not None
    yield Track(
        group="Alerts",
        title="Anomaly score",
        colour="score",
        summary=f"alert above {_ALERT_SCORE}",
        lines=[Line("", "score", _points(selection, scores, pixels))],
        threshold=_ALERT_SCORE,
        tall=not has_answers,
    )
    for kind, title in wording.ALERTS.items():
        if len(own := selection.alerts.filter(kind=kind)):
            summary = wording.counted(len(own), "alert")
            spans = series.spans(own, pixel_s)
            yield Track("Alerts", title, wording.tone_of(kind), summary, spans)


def _signal(selection: Selection, archive: Archive, pixels: int) -> dict[str, Line]:
    if selection.period.seconds > LONGEST_SIGNAL_S:
        return {}
    start, end = selection.period.microseconds
    return {
        name: Line("", "signal", channel.points(start, end, pixels))
        for name, channel in archive.channels(start, end).items()
    }


def _points(selection: Selection, values: pl.Series, pixels: int) -> Points:
    """Take a value for each window of `with_margin`."""
    coverage, numbers = selection.coverage, values.to_numpy()
    whole = Series(coverage.ends, numbers, numbers, coverage.after_gap)
    return whole.points(*selection.period.microseconds, pixels)
