"""For `doctor`: read the real source against the real release, to see whether answers come."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from hushfleet.ml.inspection import Inspector
from hushfleet.ml.quality import Quality
from hushfleet.release import Release
from hushfleet.report import EventKind, names_of
from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.sources.base import Source
from hushfleet_edge.sources.factory import open_trial
from hushfleet_edge.sources.selection import needed_columns
from hushfleet_edge.sources.timeline import Timeline
from hushfleet_edge.sources.windows import Windower
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.progress import Progress

SHORTEST_WAIT_S = 20  # channels on several topics may take 15 s to make a first row
LONGEST_WAIT_S = 90
_WINDOWS_WAITED_FOR = 3

_REMEDIES = {
    Quality.MISSING: "Connect those sensors, and check that the source names them as the job does.",
    Quality.STUCK: "Check those sensors and their wiring.",
    Quality.OUT_OF_RANGE: "Check that their units are those of the training data.",
    Quality.WRONG_RATE: "Set the sensor to the release's rate, or give its rows timestamps.",
}


def try_source(settings: DeviceSettings, release: Release, device: str, clock: Clock) -> str:
    """Describe the first window that can be answered, or raise InputError if none would be."""
    assert settings.source
    window_s = release.job_config.data.window / release.rate if release.rate else 0
    wait_s = min(max(SHORTEST_WAIT_S, _WINDOWS_WAITED_FOR * window_s), LONGEST_WAIT_S)
    trial = _Trial(release, gap_s=settings.source.gap)
    source = open_trial(settings.source, device=device, counts=trial.counts, clock=clock)
    with contextlib.ExitStack() as held:
        held.callback(source.close, all_stored=True)
        warnings = held.enter_context(_caught_warnings())
        source.select(needed_columns(settings, release))
        deadline = clock.monotonic() + wait_s
        while not (source.ended or trial.answered) and clock.monotonic() < deadline:
            trial.read(source)

    rows = trial.counts["rows"]
    if trial.answered:
        return f"release {release.version} answers it, after {rows:,} rows"
    if trial.fault:
        raise trial.fault
    if trial.counts["gaps"] or (rows and source.ended):
        raise InputError(
            f"its {rows:,} rows, with {trial.counts['gaps']:,} gaps, make no window of "
            f"{release.job_config.data.window}",
            "Check its timestamps, or set `gap` to the seconds that make a real one.",
        )
    if rows:
        return f"{rows:,} sound rows came in {wait_s:.0f} s, which is not yet a window"
    if warnings:
        raise InputError(warnings[-1], "No row came.")
    if settings.source.stdin and not any(trial.counts.values()):
        return "not tried: pipe the sensor's program into `doctor`"
    if release.rate and wait_s * release.rate < 2:
        return f"not tried: a row comes only every {1 / release.rate:,.0f} s"
    faults = "".join(f", and {n:,} {what.replace('_', ' ')}" for what, n in (+trial.counts).items())
    raise InputError(
        f"it gave no row{faults}", "Check that the sensor is sending, and the source's settings."
    )


def ask_running_agent(settings: DeviceSettings) -> str:
    """Do the same from a running agent's state, for a source that only one process can read."""
    progress = Outbox(settings.state_folder).load(Progress) or Progress()
    if faults := [kind for kind in progress.alerts.raised if kind is not EventKind.ANOMALY]:
        fault = f"the running agent has raised: {', '.join(faults)}"
        raise InputError(fault, "Stop it and run `doctor` again, to see the cause.")
    return f"the running agent has no fault raised, after {progress.windows:,} windows"


class _Trial:
    """The agent's own steps, from readings to each window's quality."""

    def __init__(self, release: Release, gap_s: float | None) -> None:
        self.counts = Counter[str]()
        self.answered = False
        self.fault: InputError | None = None  # of the last window
        self._schema = schema = release.job_config.data
        self._timeline = Timeline(self.counts, gap_s)
        self._timeline.expect(schema.window, release.rate)
        self._windower = Windower(schema, release.rate)
        self._inspector = Inspector(schema, release.scaling, release.normal)

    def read(self, source: Source) -> None:
        readings = source.read()
        parts = self._timeline.split(readings) if readings else []
        if source.ended:
            parts += self._timeline.finish()
        for windows in filter(None, map(self._windower.cut, parts)):
            found = self._inspector.inspect(
                windows.rows,
                continues=windows.continues,
                wrong_rate=windows.wrong_rate,
                any_level=not self._schema.label,  # its own baseline will set its range
            )
            self.answered |= bool(np.any(found.quality == Quality.OK))
            if quality := Quality(found.quality[-1]):
                channels = ", ".join(names_of(found.at_fault[-1], self._schema.channels))
                fault = f"no window can be trusted: {quality!s}, in {channels}"
                self.fault = InputError(fault, _REMEDIES[quality])


@contextlib.contextmanager
def _caught_warnings() -> Iterator[list[str]]:
    """Collect what a live source logs in place of raising, since the agent would carry on."""
    caught = list[str]()

    def catch(record: logging.LogRecord) -> bool:
        caught.append(record.getMessage())
        return False

    logger = logging.getLogger("hushfleet_edge.health")
    logger.addFilter(catch)
    try:
        yield caught
    finally:
        logger.removeFilter(catch)
