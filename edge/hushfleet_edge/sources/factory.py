"""Which source a device's settings mean."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hushfleet.data.recordings import find_recordings
from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.settings import SourceSettings
from hushfleet_edge.sources.base import Source
from hushfleet_edge.sources.files import Follow, Replay
from hushfleet_edge.sources.hold import SampleAndHold
from hushfleet_edge.sources.journal import Journal
from hushfleet_edge.sources.journalled import Journalled
from hushfleet_edge.sources.readings import SavedCursors
from hushfleet_edge.sources.serial_port import open_serial
from hushfleet_edge.sources.stdin import open_stdin


def open_source(
    settings: SourceSettings,
    *,
    pushes: Source | None = None,
    device: str,
    state_folder: Path,
    cursors: SavedCursors,
    counts: Counter[str],
    once: bool,
    clock: Clock,
) -> Source:
    """Start reading. The source adds to `counts` whatever it finds wrong with the data.

    `pushes` takes the place of the sensor that the settings name.
    """
    if settings.files:
        return Replay(_recordings(settings), cursors, clock)
    if settings.follow:
        return Follow(settings.follow, cursors, counts, once=once, clock=clock)
    journal = Journal(state_folder / "journal", cursors, clock)
    if pushes:  # a program waits in `push`, so it has no rows to read ahead
        return Journalled(pushes, journal, reads_ahead=False, clock=clock)
    return Journalled(
        _open_sensor(settings, device=device, counts=counts, marks=journal.marks, clock=clock),
        journal,
        reads_ahead=not settings.waits_for_queue(once=once),
        in_flight=settings.broker.in_flight if settings.broker else math.inf,
        clock=clock,
    )


def open_trial(
    settings: SourceSettings, *, device: str, counts: Counter[str], clock: Clock
) -> Source:
    """For `doctor`: start reading, and leave the agent's cursors, journal and session alone."""
    if settings.files:
        return Replay(_recordings(settings), (), clock)
    if settings.follow:
        return Follow(settings.follow, (), counts, once=True, clock=clock)
    return _open_sensor(settings, device=device, counts=counts, marks=None, clock=clock)


def _open_sensor(
    settings: SourceSettings,
    *,
    device: str,
    counts: Counter[str],
    marks: Iterable[bytes] | None,
    clock: Clock,
) -> Source:
    if settings.serial:
        sensor = open_serial(settings.serial, counts, clock)
    elif settings.broker:
        from hushfleet_edge.sources.mqtt import open_mqtt  # paho loads only where it is used

        sensor = open_mqtt(settings, device=device, counts=counts, marks=marks, clock=clock)
    else:
        sensor = open_stdin(counts, clock)
    return SampleAndHold(sensor, settings.hold, clock) if settings.hold else sensor


def probe_source(settings: SourceSettings) -> str:
    """For `doctor`: describe the source without reading from it, or raise if it is not there."""
    if settings.files:
        return f"{len(_recordings(settings))} files"
    if settings.broker:
        from hushfleet_edge import broker

        return broker.probe(settings.broker)
    if path := settings.serial.port if settings.serial else settings.follow:
        if not path.exists():
            raise InputError(f"{path} does not exist", "Connect the sensor, or correct the path.")
        if not os.access(path, os.R_OK):
            hint = "Add the agent's user to the file's group, and a port to the unit's DeviceAllow."
            raise InputError(f"cannot read {path}", hint)
        return str(path)
    return "standard input"


def _recordings(settings: SourceSettings) -> list[Path]:
    """Return the files to replay, in order and each once."""
    return list(dict.fromkeys(path for each in settings.files for path in find_recordings(each)))
