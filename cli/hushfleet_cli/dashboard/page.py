"""What the page shows. Each part that the reader's key does not open says so."""

from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from hushfleet.support import pages
from hushfleet.support.errors import AccessDenied, Error
from hushfleet_cli import plots
from hushfleet_reader import answers, signal
from hushfleet_reader.reader import Reader, query

SPANS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
_POINTS = 2000  # across a plot
_CHANNELS = 6


@dataclass
class Page:
    span: str
    device: str | None = None
    fleet: pl.DataFrame = field(default_factory=pl.DataFrame)
    plots: dict[str, str] = field(default_factory=dict)
    latest: pl.DataFrame = field(default_factory=pl.DataFrame)
    alerts: int = 0
    notes: dict[str, str] = field(default_factory=dict)  # why a part is absent
    unread: list[str] = field(default_factory=list)


def render(reader: Reader, device: str | None, span: str | None) -> str:
    page = Page(span if span in SPANS else "day")
    try:
        _fill(page, reader, device)
    except Error as error:
        page.notes["cloud"] = str(error)
    return pages.render(__package__, "dashboard.html", page=page, spans=SPANS)


def _fill(page: Page, reader: Reader, device: str | None) -> None:
    """Every call is made before anything is decrypted, so that the cloud cannot time that."""
    page.fleet = reader.fleet()
    release = reader.newest_release()
    active = page.fleet.filter(pl.col("records") > 0)
    chosen = active.filter(device=device) if device else active
    downloads = {}
    if not chosen.is_empty():
        page.device = chosen["device"][0]
        start = chosen["newest"][0] - SPANS[page.span]
        for part in ("answers", "signal"):
            downloads[part] = reader.download(
                query(
                    chosen["device"][0], start, signal=part == "signal", reports=part == "answers"
                )
            )

    if release and release.rounds:
        page.plots["training"] = plots.rounds(release.rounds)
    for part, download in downloads.items():
        decode, draw = (
            (signal.by_row, _signal) if part == "signal" else (answers.by_window, _answers)
        )
        try:
            frame = reader.checked(decode(download), download)
        except AccessDenied as error:
            page.notes[part] = str(error)
            continue
        page.unread += list(dict.fromkeys(map(str, download.unread)))[:10]
        if not frame.is_empty():
            page.plots[part] = draw(frame)
        if part == "answers" and not frame.is_empty():
            page.latest = frame.tail(8).reverse()
            page.alerts = int(frame["alert"].sum())


@pages.style()
def _answers(frame: pl.DataFrame) -> str:
    figure, [top, bottom] = pages.figure(2, height=4)
    shown = frame.drop_nulls("answer").gather_every(1 + len(frame) // _POINTS)
    top.plot(shown["time"].to_numpy(), shown["answer"].to_list(), "|", markersize=9)
    top.set_ylabel("answer")
    _band(bottom, frame, "anomaly")
    alerts = frame.filter("alert").gather_every(1 + len(frame) // (10 * _POINTS))
    bottom.plot(alerts["time"].to_numpy(), alerts["anomaly"].to_numpy(), ".", color="#b8434e")
    return pages.svg(figure)


@pages.style()
def _signal(frame: pl.DataFrame) -> str:
    names = frame.drop("device", "time").columns[:_CHANNELS]
    figure, panels = pages.figure(len(names), height=0.6 + 0.8 * len(names))
    for name, axes in zip(names, panels, strict=True):
        _band(axes, frame, name)
    return pages.svg(figure)


def _band(axes: Axes, frame: pl.DataFrame, name: str) -> None:
    """The least and the most in each slice of time, so that thinning hides no spike."""
    starts = np.arange(0, len(frame), 1 + len(frame) // _POINTS)
    times = frame["time"].to_numpy()[starts]
    values = frame[name].to_numpy()
    low = np.fmin.reduceat(values, starts)
    high = np.fmax.reduceat(values, starts)
    axes.plot(times.repeat(2), np.column_stack([low, high]).ravel(), linewidth=0.7)
    axes.set_ylabel(name)
