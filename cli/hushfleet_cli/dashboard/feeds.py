"""Keeping up with the cloud. Nothing else in the dashboard calls it.

Each feed asks on a fixed beat, and another thread decrypts what comes. Opening a device fetches its
whole history, so the cloud learns which devices are opened, and nothing of what is looked at in
one. Pages read only what has already come, so a slow cloud holds up none of them.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import polars as pl

from hushfleet.access.member_config import Standing
from hushfleet.ml.quality import Quality
from hushfleet.release import Release
from hushfleet.report import Event, EventKind, Flag
from hushfleet.support.errors import AccessDenied, Error
from hushfleet_cli.dashboard.archive import Archive
from hushfleet_cli.dashboard.history import History, compact
from hushfleet_reader import answers, events, reports
from hushfleet_reader.download import Download
from hushfleet_reader.polling import Poller
from hushfleet_reader.reader import Reader, query
from hushfleet_reader.reports import OpenRecord
from hushfleet_reader.sequences import Sequences

T = TypeVar("T")

BEAT_S = 5.0
OPEN_DEVICES = 8  # whose histories are kept
CLOCK_SLACK = timedelta(minutes=10)  # a window that is later than now by more is in the future
_SLOW_BEATS = 12  # from one look at the archive, or at the releases, to the next
_SIGNAL_OVERLAP = timedelta(minutes=10)
_RECORDS_AT_ONCE = 4096
# A history of more records than this is shown from its last days, while the rest is on its way.
_LONG_HISTORY = 20_000
_LAST_DAYS = timedelta(days=2)
# The fleet's alerts go back a day, or as far as this many reports of the default beat do.
_FLEET_REPORTS = 100_000
_REPORT_S = 30
_KEPT_FAULTS = 20


@dataclass(frozen=True)
class DeviceStatus:
    """What the owner and the cloud say of one device."""

    name: str
    standing: Standing | None = None  # None if the owner's list does not have it
    last_contact: datetime | None = None
    connected: bool = False
    release: int = 0
    backlog: int = 0
    records: int = 0
    waiting: int = 0
    failed: int = 0
    dropped: int = 0

    @property
    def revoked(self) -> bool:
        return bool(self.standing and Standing.REVOKED in self.standing)

    def may_open(self, what: Standing) -> bool:
        return self.standing is None or what in self.standing


@dataclass
class Faults:
    """What could not be read of one device."""

    denied: bool = False
    causes: dict[str, Error] = field(
        default_factory=dict
    )  # the first few of each type, by their text

    def note(self, cause: Error) -> None:
        if isinstance(cause, AccessDenied):
            self.denied = True
        elif sum(type(kept) is type(cause) for kept in self.causes.values()) < _KEPT_FAULTS:
            self.causes = self.causes | {str(cause): cause}


@dataclass
class Activity:
    """What one device has lately reported. Times are seconds since 1970."""

    last_window: float = 0
    last_alert: str | None = None  # the kind that the last window shows
    events: dict[str, Event] = field(default_factory=dict)
    faults: Faults = field(default_factory=Faults)

    def add(self, record: OpenRecord, not_after: float) -> None:
        if record.report.events:
            self.events = self.events | {event.id: event for event in record.report.events}
        table = record.report.windows
        if len(table) and self.last_window <= (last := table[-1])["time"] <= not_after:
            self.last_window = float(last["time"])
            kind = str(Quality(last["quality"])) if last["quality"] else EventKind.ANOMALY.value
            self.last_alert = kind if last["flags"] & Flag.ALERT.value else None


class _Feed:
    """Owns some pollers, and the threads that take in what they fetch."""

    def __init__(self) -> None:
        self._pollers: list[Poller[Any]] = []
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        for poller in self._pollers:
            poller.stop()

    def _follow(
        self, fetch: Callable[[], T], beat_s: float, take: Callable[[Poller[T]], None]
    ) -> None:
        self._pollers.append(poller := Poller(fetch, beat_s))
        threading.Thread(target=take, args=(poller,), daemon=True).start()
        if self._stopped:
            poller.stop()


class DeviceFeed(_Feed):
    """One device's whole history, and its signal if the reader's key opens that."""

    def __init__(self, reader: Reader, status: Callable[[], DeviceStatus], beat_s: float) -> None:
        super().__init__()
        self.history = History()
        self.models: dict[str, History] = {}  # the answers of each cloud model, by its name
        self.archive = Archive()
        self.faults = Faults()
        self.signal_faults = Faults()
        self.gaps: list[Error] = []
        self.begins_late = False  # whether records are missing before the first
        self.complete_until: datetime | None = None  # by the device's own signatures
        self.error: Error | None = None  # of the last call
        self.records_read = 0
        self._reader = reader
        self._status = status
        self._beat_s = beat_s
        self._followed_models = set[str]()
        self._signal_since: datetime | None = None
        first = status()
        self.loading = first.may_open(Standing.OPENS_ANSWERS)
        self.loading_signal = first.may_open(Standing.OPENS_SIGNAL)
        if self.loading:
            everything = query([first.name], reports=True, following=True)
            self._follow(reader.news(everything), beat_s, self._take_answers)
        if self.loading_signal:
            self._follow(self._fetch_signal, _SLOW_BEATS * beat_s, self._take_signal)

    def follow_models(self, names: Iterable[str]) -> None:
        """Fetch every cloud model's answers, so that choosing a lane asks the cloud nothing."""
        status = self._status()
        if status.may_open(Standing.OPENS_ANSWERS):
            for name in set(names) - self._followed_models:
                self._followed_models.add(name)
                fetch = self._reader.news(query([status.name], cloud_model=name))
                self._follow(fetch, self._beat_s, functools.partial(self._take_model, name))

    def _take_model(self, name: str, downloads: Poller[Download]) -> None:
        sequences = Sequences()
        for download in downloads:
            if not isinstance(download, Error):
                history = self._extended(self.models.get(name, History()), download, sequences)
                self.models = self.models | {name: history}

    def _take_answers(self, downloads: Poller[Download]) -> None:
        if self._status().records > _LONG_HISTORY:
            self._show_last_days()
        sequences = Sequences()
        for download in downloads:
            if isinstance(download, Error):
                self.error = download
                continue
            self.history = self._extended(self.history, download, sequences)
            self.gaps = [gap.cause for gap in sequences.gaps(from_the_start=False)]
            self.begins_late = len(list(sequences.gaps())) > len(self.gaps)
            self.complete_until = download.complete_until.get(self._status().name)
            self.error = None
            self.loading = False

    def _show_last_days(self) -> None:
        since = datetime.now(UTC) - _LAST_DAYS
        try:
            download = self._reader.download(query([self._status().name], since, reports=True))
        except Error as error:
            self.error = error
            return
        self.history = self._extended(self.history, download, Sequences())
        self.records_read = 0

    def _extended(self, history: History, download: Download, sequences: Sequences) -> History:
        """Decrypt a download, note its faults, and return the history with its contents."""
        records = reports.opened(download, sequences, with_waiting=True)
        windows: list[pl.DataFrame] = []
        found: list[Event] = []
        while not self._stopped and (batch := list(itertools.islice(records, _RECORDS_AT_ONCE))):
            windows += map(compact, answers.by_source(download, batch))
            found += [event for record in batch for event in record.report.events]
            self.records_read += len(batch)
        for item in download.unread:
            self.faults.note(item.cause)
        if not (windows or found):
            return history
        return history.extended(windows, events.tabulate(found), download.releases)

    def _fetch_signal(self) -> Download:
        """Cells have no cursor, so ask from a time before which the device had sent them all."""
        status = self._status()
        download = self._reader.download(query([status.name], self._signal_since, signal=True))
        if status.last_contact and not (status.backlog and self._signal_since):
            self._signal_since = status.last_contact - _SIGNAL_OVERLAP
        return download

    def _take_signal(self, downloads: Poller[Download]) -> None:
        for download in downloads:
            if not isinstance(download, Error):
                self.archive.add(download)
                for item in download.unread:
                    self.signal_faults.note(item.cause)
                self.loading_signal = False


class FleetFeed(_Feed):
    """The fleet's status and recent alerts, and a feed for each device that has been opened."""

    def __init__(self, reader: Reader, beat_s: float = BEAT_S) -> None:
        super().__init__()
        self.reader = reader
        self.beat_s = beat_s
        self.devices = {name: DeviceStatus(name, each) for name, each in reader.enrolled().items()}
        self.heard: datetime | None = None  # from the cloud, last
        self.error: Error | None = None  # of the last call for the status
        self.release: Release | None = None  # the newest
        self.cloud_models: list[str] = []
        self.activity = defaultdict[str, Activity](Activity)
        self.lookback: timedelta | None = None  # how far back `activity` goes
        self.loading = True
        self._opened: dict[str, DeviceFeed] = {}
        self._opening = threading.Lock()
        self._beats = 0
        self._follow(self._fetch_status, beat_s, self._take_status)

    def open(self, name: str) -> DeviceFeed:
        """Return a device's feed. Only the first call for it starts any download."""
        with self._opening:
            if name not in self._opened:
                if len(self._opened) >= OPEN_DEVICES:
                    self._opened.pop(next(iter(self._opened))).stop()
                known = self.devices[name]
                self._opened[name] = DeviceFeed(
                    self.reader, lambda: self.devices.get(name, known), self.beat_s
                )
                self._opened[name].follow_models(self.cloud_models)
            return self._opened[name]

    def stop(self) -> None:
        super().stop()
        for name in list(self._opened):
            self._close(name)

    def _close(self, name: str) -> None:
        with self._opening:
            if feed := self._opened.pop(name, None):
                feed.stop()

    def _fetch_status(self) -> dict[str, DeviceStatus]:
        rows = self.reader.fleet().drop("newest").rename({"device": "name"}).to_dicts()
        if self._beats % _SLOW_BEATS == 0:
            with contextlib.suppress(Error):  # a release that does not open must not hide the fleet
                self.release = self.reader.newest_release()
                self.cloud_models = self.reader.cloud_models()
        self._beats += 1
        standings = self.reader.enrolled()
        devices = {name: DeviceStatus(name, standing) for name, standing in standings.items()}
        return devices | {
            row["name"]: DeviceStatus(standing=standings.get(row["name"]), **row) for row in rows
        }

    def _take_status(self, statuses: Poller[dict[str, DeviceStatus]]) -> None:
        for devices in statuses:
            if isinstance(devices, Error):
                self.error = devices
                continue
            before = self.devices
            self.devices = devices
            for name in list(self._opened):
                old, new = before.get(name), devices.get(name)
                # What the cloud has erased or let expire must not live on here.
                if not (old and new) or new.records < old.records or new.standing != old.standing:
                    self._close(name)
                    if new:
                        self.open(name)  # now, and not at a time that a click would choose
            with self._opening:
                for feed in self._opened.values():
                    feed.follow_models(self.cloud_models)
            if not self.lookback:
                self._follow_activity()
            self.error = None
            self.heard = datetime.now(UTC)

    def _follow_activity(self) -> None:
        sending = sum(device.records > 0 for device in self.devices.values())
        hours = _FLEET_REPORTS * _REPORT_S / max(sending, 1) / 3600
        minutes = 60 * min(24, math.floor(hours)) or max(5, math.floor(6 * hours) * 10)
        self.lookback = timedelta(minutes=minutes)
        since = datetime.now(UTC) - self.lookback
        asked = query((), since, reports=True, without_replies=True)
        self._follow(self.reader.news(asked), self.beat_s, self._take_activity)

    def _take_activity(self, downloads: Poller[Download]) -> None:
        for download in downloads:
            if not isinstance(download, Error):
                not_after = (datetime.now(UTC) + CLOCK_SLACK).timestamp()
                for record in reports.opened(download, Sequences()):
                    self.activity[record.metadata.device].add(record, not_after)
                for item in download.unread:
                    self.activity[item.device].faults.note(item.cause)
                self.loading = False
