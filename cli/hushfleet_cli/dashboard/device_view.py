"""A device's page: what it shows, and in plain sentences what it cannot."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from typing import Annotated, Any

import msgspec
import polars as pl

from hushfleet.access.member_config import Standing
from hushfleet.support.errors import IntegrityError
from hushfleet.support.libraries import MissingLibrary
from hushfleet_cli.dashboard import fleet_view, panels, timeline, wording
from hushfleet_cli.dashboard.feeds import CLOCK_SLACK, DeviceFeed, DeviceStatus, FleetFeed
from hushfleet_cli.dashboard.history import History, Lane
from hushfleet_cli.dashboard.period import Link, Period, Span
from hushfleet_cli.dashboard.selection import Selection
from hushfleet_reader.episodes import zone_named

_END_OF_TIME = datetime(5000, 1, 1, tzinfo=UTC)


class DeviceQuery(msgspec.Struct, frozen=True):
    name: str
    span: Span | None = None
    on: date | None = None  # the span's last day
    start: datetime | None = msgspec.field(default=None, name="from")
    end: datetime | None = msgspec.field(default=None, name="to")
    lane: str = ""
    zone: str = "UTC"
    pixels: Annotated[int, msgspec.Meta(ge=1, le=8000)] = 1000


@dataclass(frozen=True)
class Notice:
    tone: str
    text: str
    details: tuple[str, ...] = ()
    link: Link | None = None
    makes_partial: bool = False  # whether the page's totals may be too low because of it


def view(fleet: FleetFeed, asked: DeviceQuery) -> dict[str, Any]:
    if not (status := fleet.devices.get(asked.name)):
        text = "This fleet has no device of that name." if fleet.heard else "Waiting for the cloud."
        return {"name": asked.name, "empty": text, "notices": [], "loading": not fleet.heard}
    feed = fleet.open(asked.name)
    loading = feed.loading  # before the history, which is whole once this is False
    history = feed.history
    notices = list(_notices(status, feed, history, loading))
    page: dict[str, Any] = {
        "name": status.name,
        "device": fleet_view.row_of(fleet, status),
        "complete_until": feed.complete_until,
        "notices": notices,
        "loading": loading and not feed.error,
    }
    if history.windows.is_empty() and history.events.is_empty():
        return page | {"empty": _why_empty(fleet, status, feed, loading)}

    selection = select(feed, status, asked)
    notices += _unanswered(selection, history)
    period = selection.period
    return page | {
        "period": {
            "start": period.start.timestamp(),
            "end": period.end.timestamp(),
            "span": period.span,
            "earlier": period.link(-1),
            "later": period.link(+1),
            "fitted": _fitted(selection),
        },
        "lanes": [{"key": lane.key, "title": lane.title} for lane, _ in _lanes(feed)],
        "lane": selection.lane.key,
        "windows": len(selection.windows),
        "partial": any(notice.makes_partial for notice in notices),
        "tiles": list(panels.tiles(selection)),
        "tracks": (tracks := timeline.tracks(selection, feed.archive, asked.pixels)),
        "signal_note": "" if tracks[-1].group == "Signal" else _why_no_signal(status, feed, period),
        "days": panels.days(selection),
        "episodes": panels.episodes(selection),
        "alerts": panels.alerts(selection),
        "quality": panels.quality(selection),
    }


def select(feed: DeviceFeed, status: DeviceStatus, asked: DeviceQuery) -> Selection:
    history = feed.history
    zone = zone_named(asked.zone)
    now = datetime.now(UTC)
    first, last = _extent(history, now)
    if asked.start and asked.end:
        period = Period.between(asked.start, asked.end)
    else:
        last_forecast = last + history.horizon(history.windows)
        period = Period.preset(asked.span, asked.on, first, last_forecast, zone)
    lanes = _lanes(feed)
    lane, answered = next((each for each in lanes if each[0].key == asked.lane), lanes[0])
    until = max(now, last) if status.connected else last
    return Selection(answered, period, lane, zone, now=until)


def _lanes(feed: DeviceFeed) -> list[tuple[Lane, History]]:
    """Return each lane with the history that holds it: the release's, then the cloud models'."""
    own = feed.history
    return [(lane, own) for lane in own.lanes] + [
        (Lane(f"model:{name}", name, ("cloud",)), replace(history, events=own.events))
        for name, history in sorted(feed.models.items())
        if len(history.windows)
    ]


def _unanswered(selection: Selection, own: History) -> Iterator[Notice]:
    """Say if a cloud model lacks some of the windows that the device has."""
    every = len(own.between(selection.period.start, selection.period.end))
    if (answered := len(selection.windows)) < every:
        text = f"{selection.lane.title} has answered {answered:,} of these {every:,} windows."
        yield Notice("idle", text, makes_partial=True)


def _extent(history: History, now: datetime) -> tuple[datetime, datetime]:
    """Return when the data begins and ends. What is dated ahead counts only if all of it is."""
    times = pl.concat([history.windows["time"], history.events["time"]])
    past = times.filter(times <= now + CLOCK_SLACK)
    chosen = past if len(past) else times if len(times) else pl.Series([now])
    first, last = chosen[[chosen.arg_min() or 0, chosen.arg_max() or 0]]
    return first.astimezone(UTC), last.astimezone(UTC)


def _dated_ahead(history: History, now: datetime) -> pl.Series:
    return history.between(now + CLOCK_SLACK, _END_OF_TIME)["time"]


def _fitted(selection: Selection) -> Link | None:
    times = selection.windows["time"]
    return Period.around(times[0], times[-1]).link() if len(times) else None


def _notices(
    status: DeviceStatus, feed: DeviceFeed, history: History, loading: bool
) -> Iterator[Notice]:
    if status.revoked:
        yield Notice("off", "The owner has revoked this device, so it can send nothing more.")
    causes = [*feed.faults.causes.values(), *feed.signal_faults.causes.values()]
    causes = [cause for cause in causes if not isinstance(cause, MissingLibrary)]
    if unsound := tuple(str(cause) for cause in causes if isinstance(cause, IntegrityError)):
        text = "Some records failed their checks, and are left out. Tell the fleet's owner."
        yield Notice("alert", text, unsound, makes_partial=True)
    if others := tuple(str(cause) for cause in causes if not isinstance(cause, IntegrityError)):
        yield Notice("warning", "Some records could not be answered or read.", others)
    if history.windows.is_empty() and history.events.is_empty():
        return
    if loading:
        text = "These are the last two days. The rest of the history is on its way."
        yield Notice("idle", text, makes_partial=True)
    if status.backlog and not status.revoked:
        text = f"The device has {wording.counted(status.backlog, 'record')} still to send."
        yield Notice("idle", text, makes_partial=True)
    if status.waiting:
        text = f"The cloud has {wording.counted(status.waiting, 'record')} still to answer."
        yield Notice("idle", text, makes_partial=True)
    if feed.gaps:
        text = "Some records are missing. They are still on the device, or were lost or withheld."
        details = tuple(gap.fault for gap in feed.gaps[-20:])
        yield Notice("warning", text, details, makes_partial=True)
    if feed.begins_late:
        text = "The cloud has not sent this device's earliest records. They may have expired."
        yield Notice("off", text)
    if feed.faults.denied:
        yield Notice("off", "Your key opens only part of this history.", makes_partial=True)
    if len(ahead := _dated_ahead(history, datetime.now(UTC))):
        count = wording.counted(len(ahead), "window")
        text = f"The sensor's clock may be wrong: it has dated {count} in the future."
        yield Notice("warning", text, link=Period.around(ahead[0], ahead[-1]).link())


def _why_empty(fleet: FleetFeed, status: DeviceStatus, feed: DeviceFeed, loading: bool) -> str:
    if feed.faults.denied or not status.may_open(Standing.OPENS_ANSWERS):
        return "Your key does not open this device. The fleet's owner can grant you one that does."
    if fleet.heard and not status.last_contact:
        return "This device has never been in touch. Its data will appear here once it starts."
    if fleet.heard and not status.records:
        return "This device has sent no records yet. They will appear here as they come."
    if not loading:
        return "This device has sent no readings yet. Check that its sensor is connected."
    if feed.error:
        return "The cloud has not sent this device's history. It will appear here once it does."
    if feed.records_read:
        return f"Decrypting its history: {wording.counted(feed.records_read, 'record')} so far."
    return "Fetching its history, which is decrypted on this machine."


def _why_no_signal(status: DeviceStatus, feed: DeviceFeed, period: Period) -> str:
    if not status.may_open(Standing.OPENS_SIGNAL) or feed.signal_faults.denied:
        return "Your key opens this device's answers, but not its raw signal."
    if feed.loading_signal:
        return "Fetching the raw signal."
    if not len(feed.archive):
        causes = [str(cause) for cause in feed.signal_faults.causes.values()]
        return (
            f"The raw signal cannot be shown: {causes[0]}"
            if causes
            else "This device has archived no raw signal."
        )
    if period.seconds > timeline.LONGEST_SIGNAL_S:
        return "Zoom in to a day or less, to see the raw signal."
    return "No raw signal has come for this period. It comes later than the answers."
