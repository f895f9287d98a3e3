"""Devices whose histories a test writes: chosen answers and events, in real sealed reports."""

import secrets

import numpy as np
from msgspec.structs import replace

from hushfleet.codecs.cells import Packer
from hushfleet.codecs.segments import Segment
from hushfleet.job import RoundReport
from hushfleet.report import ANOMALY_SCORES, MAX_WINDOWS, Event, EventKind, Flag, Report, Room
from hushfleet.report import window_dtype as dtype_of
from hushfleet.support import files
from hushfleet_edge.uplink.sealing import Place, Sealer
from hushfleet_protos.devices_pb2 import Report as CheckIn
from simulated import Device
from support import JOB_CONFIG, SCHEMA, untrained_model

STEP_S = 1.28  # between windows, as in the demo


def windows(start, labels, *, step=STEP_S, channels=3):
    """A calm window for each label. The first one's readings begin at `start`."""
    table = np.zeros(len(labels), dtype_of(channels))
    table["time"] = start + step * (2 + np.arange(len(labels)))
    table["label"], table["value"] = labels, 0.9
    table["anomaly"] = ANOMALY_SCORES.searchsorted(0.3) + np.arange(len(labels)) % 5
    return table


def bout(start, label, seconds, **options):
    return windows(start, [label] * (round(seconds / STEP_S) - 1), **options)


def shock(table, place, score):
    """Make two windows anomalous, and return the events that a device would raise and clear."""
    table["anomaly"][place : place + 2] = ANOMALY_SCORES.searchsorted(score)
    table["flags"][place : place + 2] = Flag.ALERT
    return alert(EventKind.ANOMALY, table["time"][place], table["time"][place + 5])


def alert(kind, raised, cleared=None, channels=("x",)):
    states = [("raised", raised, channels)] + [("cleared", cleared, ())] * (cleared is not None)
    return [
        Event(secrets.token_hex(8), "", float(time), 0, kind, state, named)
        for state, time, named in states
    ]


class Reporter(Device):
    """A device with `latents = false`."""

    def __init__(self, bundle, release):
        super().__init__(bundle, release)
        self.sealer = Sealer(bundle, None, self._keep, latents=False)
        self.cell_stream, self.cells, self.packer = secrets.token_bytes(16), 0, Packer()

    def report(self, *tables, events=()):
        table = np.concatenate(tables)
        table["number"] = self.window + np.arange(len(table))
        self.window += len(table)
        sealed = []
        for first in range(0, len(table), MAX_WINDOWS):
            report = Report(table[first : first + MAX_WINDOWS], () if first else events)
            room = Room(max(len(report.windows), 8 * len(report.events)))
            span = float(report.times.min()), float(report.times.max())
            place = Place(self.stream, self.sequence)
            sealed.append(self.sealer.seal_report(self.release, report, room, place, span))
            self.sequence += 1
        self.send(*sealed)

    def archive(self, rows, start, channels, rate=50):
        times = np.rint(1e6 * (start + np.arange(len(rows)) / rate)).astype(np.int64)
        for first in range(0, len(rows), 3000):
            part = slice(first, first + 3000)
            self.packer.add(Segment.of(rows[part], times[part], channels, 0.01).to_bytes())
        sealed = []
        while not self.packer.idle:
            place = Place(self.cell_stream, self.cells)
            sealed.append(self.sealer.seal_cell(self.release, self.packer.cell(), place, 0))
            self.cells += 1
        self.send(*sealed)

    def check_in(self, backlog=0):
        with self.link() as cloud:
            cloud.devices.CheckIn(CheckIn(release=self.release.version, backlog=backlog))


def release_for(fleet, **schema):
    """Release an untrained model for another task. Only a `Reporter` can run it."""
    job_config = replace(JOB_CONFIG, data=replace(SCHEMA, **schema))
    rounds = tuple(RoundReport(n, 3, 1 - 0.5 / n, 1 - 0.4 / n, 0, 0) for n in range(1, 9))
    model = replace(untrained_model(job_config), rounds=rounds)
    files.write(fleet.owner.model_path, model.to_bytes(), replace=True)
    return fleet.release_model()
