"""The figures and lists around a device's timeline."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

import polars as pl

from hushfleet.ml.quality import Quality
from hushfleet.report import EventKind
from hushfleet_cli.dashboard import wording
from hushfleet_cli.dashboard.period import Link, Period
from hushfleet_cli.dashboard.selection import SECONDS, Selection
from hushfleet_cli.dashboard.timeline import NO_ANSWER, class_colour
from hushfleet_reader.episodes import midnight

LISTED = 200  # rows of a list. An export has them all.
_CALENDAR_DAYS = 120  # a longer period shows only the days that have data
_OUTAGES = [EventKind.SILENT.value, EventKind.NO_WINDOWS.value]
_CLOSE_UP = timedelta(minutes=2)  # of an alert's beginning


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    hint: str = ""
    tone: str = ""
    link: Link | None = None
    is_total: bool = False  # so it may be too low while records are missing


def tiles(selection: Selection) -> Iterator[Tile]:
    windows = selection.windows
    if selection.episodes is not None:
        answered = selection.episodes.drop_nulls("answer")
        by_class = answered.group_by("answer").agg(seconds=SECONDS.sum()).sort("seconds", "answer")
        most = f"The most: {by_class['answer'][-1]}" if len(by_class) else ""
        total_s = by_class["seconds"].sum()
        yield Tile("Total time", wording.duration(float(total_s)), most, is_total=True)
        longest = wording.duration(answered.select(SECONDS.max()).item() or 0)
        yield Tile("Episodes", f"{len(answered):,}", f"The longest: {longest}", is_total=True)
    elif selection.values is not None:
        values = selection.values.drop_nulls().to_numpy()
        label, hint = "Latest", "In this period"
        if ahead_s := selection.history.horizon(windows).total_seconds():
            label, hint = "Latest forecast", f"For {wording.duration(ahead_s)} later"
        yield Tile(label, wording.number(values[-1]), hint)
        extremes = f"From {wording.number(values.min())} to {wording.number(values.max())}"
        yield Tile("Mean", wording.number(values.mean(dtype=float)), extremes)
    else:
        watched = wording.duration(selection.qualities.select(SECONDS.sum()).item())
        hint = wording.counted(len(windows), "window")
        yield Tile("Time watched", watched, hint, is_total=True)
        anomalous_s = selection.seconds_in_alert(EventKind.ANOMALY.value)
        yield Tile("Time anomalous", wording.duration(anomalous_s), is_total=True)

    alerts = selection.alerts
    ongoing = int(alerts["ongoing"].sum())
    hint = f"{ongoing:,} not yet cleared" if ongoing else "All cleared" if len(alerts) else ""
    yield Tile("Alerts", f"{len(alerts):,}", hint, "alert" if ongoing else "", is_total=True)
    if (place := windows["anomaly"].arg_max()) is not None:
        worst = windows.row(place, named=True)
        link = Period.around(worst["time"], worst["time"]).link()
        tone = "alert" if worst["alert"] else ""
        yield Tile("Highest anomaly score", f"{worst['anomaly']:.3g}", "See it", tone, link)


def days(selection: Selection) -> dict[str, Any]:
    """Return each local day's totals: minutes of each class, or else minutes of each alert."""
    if selection.episodes is not None:
        minutes = selection.minutes(selection.episodes, "answer")
        names = [*selection.history.class_names, None]
        legend = {n: (NO_ANSWER if n is None else n, class_colour(selection, n)) for n in names}
    else:
        minutes = selection.minutes(selection.alerts, "kind")
        legend = {kind: (title, wording.tone_of(kind)) for kind, title in wording.ALERTS.items()}
    totals = {(day, key): value for day, key, value in minutes.rows()}
    keys = [key for key in legend if key in set(minutes[:, 1])]
    rows = [
        _day(selection, day, [totals.get((day, key), 0.0) for key in keys])
        for day in _calendar(selection)
    ]
    sums = [sum(row["minutes"][index] for row in rows) for index in range(len(keys))]
    return {
        "title": "Time in alert, by day" if selection.episodes is None else "Time by day",
        "series": [
            {
                "name": legend[key][0],
                "colour": legend[key][1],
                "total": wording.duration(60 * total),
            }
            for key, total in zip(keys, sums, strict=True)
        ],
        "rows": rows,
        "has_values": selection.values is not None,
    }


def episodes(selection: Selection) -> dict[str, Any] | None:
    if selection.episodes is None:
        return None
    answered = selection.episodes.drop_nulls("answer")
    rows = [
        {
            "title": name,
            "colour": class_colour(selection, name),
            "start": start,
            "length": wording.duration((end - start).total_seconds()),
            "link": Period.around(start, end).link(),
        }
        for start, end, name in answered["start", "end", "answer"].tail(LISTED).reverse().rows()
    ]
    return {"total": len(answered), "rows": rows}


def alerts(selection: Selection) -> dict[str, Any]:
    latest = selection.alerts.tail(LISTED).reverse()
    rows = [_alert(selection, **row) for row in latest.iter_rows(named=True)]
    return {"total": len(selection.alerts), "rows": rows}


def quality(selection: Selection) -> list[dict[str, Any]]:
    """Return the time that the sensor was good, and the time and channels of each fault."""
    seconds = dict(selection.qualities.group_by("quality").agg(SECONDS.sum()).rows())
    for kind in _OUTAGES:  # which leave no windows to judge
        seconds[kind] = selection.seconds_in_alert(kind)
    if not (whole := sum(seconds.values())):
        return []
    faults = [str(quality) for quality in Quality if quality is not Quality.OK] + _OUTAGES
    rows = [
        (str(Quality.OK), "Good", "good"),
        *((kind, wording.ALERTS[kind], "warning") for kind in faults),
        *([(None, "Not judged", "off")] if None in seconds else []),  # by Hushfleet 0.1.0
    ]
    named = selection.alerts.select("kind", "channels").explode("channels").drop_nulls().unique()
    return [
        {
            "title": title,
            "colour": colour,
            "fraction": seconds.get(kind, 0) / whole,
            "share": wording.share(seconds.get(kind, 0), whole),
            "length": wording.duration(seconds.get(kind, 0)),
            "channels": sorted(channel for its_kind, channel in named.rows() if its_kind == kind),
        }
        for kind, title, colour in rows
    ]


def _calendar(selection: Selection) -> list[date]:
    period, zone = selection.period, selection.zone
    first = period.start.astimezone(zone).date()
    count = ((period.end - timedelta(microseconds=1)).astimezone(zone).date() - first).days + 1
    if count <= _CALENDAR_DAYS:
        return [first + timedelta(number) for number in range(count)]
    runs = selection.qualities.with_columns(any=pl.lit(True))
    return selection.minutes(runs, "any")["day"].to_list()


def _day(selection: Selection, day: date, minutes: list[float]) -> dict[str, Any]:
    start = max(midnight(day, selection.zone), selection.period.start)
    end = min(midnight(day + timedelta(1), selection.zone), selection.period.end)
    windows = selection.history.between(start, end)
    row = {"day": day, "minutes": minutes, "total": wording.rough_duration(60 * sum(minutes))}
    if len(windows):
        row["link"] = Period.around(windows["time"][0], windows["time"][-1]).link()
    if (
        selection.values is not None
        and (own := selection.lane.answers(windows, "value")) is not None
    ):
        values = own.drop_nulls().to_numpy()
        figures = values.min(), values.mean(dtype=float), values.max()
        row["values"] = [wording.number(figure) for figure in figures]
    return row


def _alert(
    selection: Selection,
    start: datetime,
    end: datetime,
    kind: str,
    channels: list[str],
    ongoing: bool,
) -> dict[str, Any]:
    details = [", ".join(channels)] if channels else []
    scores = selection.history.between(start, end + timedelta(microseconds=1))["anomaly"]
    if kind == EventKind.ANOMALY and len(scores):
        details.append(f"score {scores.to_numpy().max():.3g}")
    length = wording.duration((end - start).total_seconds()) if end > start else ""
    return {
        "title": wording.ALERTS[kind],
        "colour": wording.tone_of(kind),
        "start": start,
        "length": "ongoing" if ongoing else length,
        "detail": " · ".join(details),
        "link": Period.around(start, min(end, start + _CLOSE_UP)).link(),
    }
