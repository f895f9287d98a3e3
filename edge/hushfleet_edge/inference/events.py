"""Turning what each window shows into alerts that are raised once and cleared once."""

import logging
import math
from collections.abc import Iterable
from typing import Literal

from hushfleet.ml.inspection import Inspection
from hushfleet.ml.quality import Quality
from hushfleet.report import Event, EventKind, WindowTable, names_of
from hushfleet.support.formats import Versioned
from hushfleet.support.hashing import digest

# An alert is cleared by this many windows in a row without it, so that a flicker is one alert.
CLEARING_WINDOWS = 4

_MOMENT_S = 0.001
_FAULTS = {quality: EventKind(str(quality)) for quality in Quality if quality is not Quality.OK}
_OUTAGES = EventKind.SILENT, EventKind.NO_WINDOWS

log = logging.getLogger(__name__)


class TrackerState(Versioned, frozen=True):
    raised: tuple[EventKind, ...] = ()
    next_window: int = 0  # windows before this one have had their events


class EventTracker:
    """Holds new events until `take` is called. It carries on from `state` after a restart."""

    def __init__(self, device: str, state: TrackerState) -> None:
        self._device = device
        self._raised = dict.fromkeys(state.raised, 0)  # and the windows since each was last seen
        self._next_window = state.next_window
        self._outage_time = -math.inf  # of the last one that this run has raised
        self._new = list[Event]()

    @property
    def state(self) -> TrackerState:
        return TrackerState(tuple(self._raised), self._next_window)

    def take(self) -> list[Event]:
        taken = self._new
        self._new = []
        return taken

    def see(self, table: WindowTable, inspection: Inspection, channels: tuple[str, ...]) -> None:
        """Raise and clear alerts by these windows."""
        if self._raised or table["flags"].any():
            for index, (window, time) in enumerate(table[["number", "time"]].tolist()):
                if window >= self._next_window:  # or else it is being answered again after a crash
                    self._see_one(window, time, _shown(inspection, index, channels))
        self._next_window = max(self._next_window, int(table["number"][-1]) + 1)

    def raise_outage(self, kind: EventKind, *, window: int, time: float) -> None:
        """Raise an alert that the next window will clear."""
        if kind not in self._raised:
            self._raised[kind] = 0
            self._outage_time = time
            self._add(kind, "raised", window, time)

    def note_interruption(self, *, window: int, time: float) -> None:
        self._add(EventKind.INTERRUPTED, "raised", window, time)

    def _see_one(self, window: int, time: float, shown: dict[EventKind, tuple[str, ...]]) -> None:
        # A faulty sensor cannot show that an anomaly is over.
        unjudged = {EventKind.ANOMALY} if shown.keys() - {EventKind.ANOMALY} else set()
        for kind in [kind for kind in self._raised if kind not in {*shown, *unjudged}]:
            self._raised[kind] += 1
            if kind in _OUTAGES or self._raised[kind] >= CLEARING_WINDOWS:
                del self._raised[kind]
                # Rows that were held up during a silence may be dated before its alert.
                after_alert = self._outage_time + _MOMENT_S if kind in _OUTAGES else time
                self._add(kind, "cleared", window, max(time, after_alert))
        for kind, channels in shown.items():
            if kind not in self._raised:
                self._add(kind, "raised", window, time, channels)
            self._raised[kind] = 0

    def _add(
        self,
        kind: EventKind,
        state: Literal["raised", "cleared"],
        window: int,
        time: float,
        channels: Iterable[str] = (),
    ) -> None:
        identity = digest(repr((self._device, window, time, kind.value, state)).encode())
        event = Event(
            id=identity[:8].hex(),
            device=self._device,
            time=time,
            window=window,
            kind=kind,
            state=state,
            channels=tuple(channels),
        )
        self._new.append(event)
        named = f" in {', '.join(event.channels)}" if event.channels else ""
        log.info("alert %s at window %d: %s%s", state, window, kind, named)


def _shown(
    inspection: Inspection, index: int, channels: tuple[str, ...]
) -> dict[EventKind, tuple[str, ...]]:
    """Return the alerts that one window shows, each with the channels behind it."""
    shown = {}
    if fault := _FAULTS.get(inspection.quality[index]):
        shown[fault] = names_of(inspection.at_fault[index], channels)
    if inspection.anomalous[index].any():
        shown[EventKind.ANOMALY] = names_of(inspection.anomalous[index], channels)
    return shown
