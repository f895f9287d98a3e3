"""A live sensor's rows outlast a power cut, and a reader sees what does not."""

import gzip
import os
import shutil
import signal
import termios
import threading
from collections import Counter

import numpy as np
import pytest

import hushfleet as hf
from hushfleet.access.bundles import DeviceBundle
from hushfleet.codecs.segments import Segment
from hushfleet.data.options import DEFAULTS
from hushfleet.data.stream import Rows
from hushfleet.data.tables import read_table
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet_edge import storage
from hushfleet_edge.archive import archiver as archiver_module
from hushfleet_edge.archive.archiver import ArchiveProgress, Archiver
from hushfleet_edge.settings import ArchiveSettings, RecordingSettings, Serial
from hushfleet_edge.sources import journal, journalled, serial_port
from hushfleet_edge.sources.base import ColumnSelection, Receipt
from hushfleet_edge.sources.journal import Journal
from hushfleet_edge.sources.live import BoundedBuffer, LiveSource
from hushfleet_edge.sources.readings import Arrival, Origin, Readings, cursors_at
from hushfleet_edge.training.recorder import Recorder
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Sealer
from serial_line import Port
from simulated import spooled_segments
from support import SCHEMA

T0 = 1_700_000_000
SENSOR = Origin("sensor")


class SetClock(Clock):
    """It started at `boot`, and has run for `ticks`."""

    boot = T0
    ticks = 0

    def now(self):
        return self.boot + self.ticks

    def monotonic(self):
        return self.ticks


def row(number, clock, times=None):
    rows = Rows(np.full((1, 3), float(number)), times)
    arrival = Arrival.at(clock)
    return Readings.of(
        rows, origin=SENSOR, first_row=number, channels=SCHEMA.channels, arrival=arrival
    )


def recovered(folder, cursors=({},)):
    found = Journal(folder, cursors, SetClock()).recovered()
    return [int(value) for readings in found for value in readings.values[:, 0]]


def test_the_journal_holds_only_what_a_consumer_lacks_and_stays_within_its_limit(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(journal, "FILE_BYTES", 1000)
    monkeypatch.setattr(journal, "LIMIT_BYTES", 10_000)
    clock = SetClock()
    written = Journal(tmp_path, [{}], clock)
    *_, last = (written.append(row(number, clock), []) for number in range(100))
    cursors = [cursors_at({last.origin: 90}), cursors_at({last.origin: 60})]
    written.trim(cursors)
    assert 40 < recovered(tmp_path)[0] <= 60
    assert recovered(tmp_path, cursors) == list(range(60, 100))
    for number in range(100, 1000):
        written.append(row(number, clock), [])
    assert len(list(tmp_path.iterdir())) <= 11
    assert recovered(tmp_path)[-100:] == list(range(900, 1000))
    written.close(keep_rows=False)
    assert not list(tmp_path.iterdir())


def test_a_torn_entry_costs_only_itself_and_later_rows_are_not_taken_for_stored_ones(tmp_path):
    clock = SetClock()
    first = Journal(tmp_path, [{}], clock)
    *_, last = (first.append(row(number, clock), []) for number in range(10))
    first.close(keep_rows=True)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-5])
    assert recovered(tmp_path) == list(range(9))
    ahead = cursors_at({last.origin: 10})  # of a consumer that had stored the torn row
    second = Journal(tmp_path, [ahead, {}], clock)
    assert second.append(row(0, clock), []).after(ahead)
    second.close(keep_rows=True)
    assert recovered(tmp_path, [ahead]) == [0]


def test_rows_are_synced_in_time_while_the_main_thread_is_busy_and_not_one_by_one(
    tmp_path, monkeypatch
):
    def sync(path):
        if path.is_file():
            synced.append(recovered(tmp_path))
            done.set()

    clock, synced, done = SetClock(), [], threading.Event()
    monkeypatch.setattr(storage, "sync_data", sync)
    buffer = BoundedBuffer(clock)
    sensor = LiveSource(SENSOR, buffer, Counter())
    source = journalled.Journalled(
        sensor, Journal(tmp_path, [{}], clock), reads_ahead=True, clock=clock
    )
    source.select(ColumnSelection(("x",), DEFAULTS))
    buffer.put(b"x\n")
    for number in range(3):
        clock.ticks += 1
        buffer.put(b"%d\n" % number)
        while len(source._ahead) <= number:
            assert not done.wait(0.01)
    clock.ticks = 1 + journalled.SYNC_S
    assert done.wait(150)
    assert synced == [[0, 1, 2]]
    assert [source.read().values.item() for _ in range(3)] == [0, 1, 2]
    source.close(all_stored=True)


def test_a_broker_that_stops_at_fewer_messages_than_was_set_waits_only_once(tmp_path):
    def send_ten():
        for _ in range(10):
            buffer.put(b"1\n", receipt=Receipt(b"", acknowledged.release))
        while buffer:
            source.read()

    clock, acknowledged = SetClock(), threading.Semaphore(0)
    buffer = BoundedBuffer(clock)
    source = journalled.Journalled(
        LiveSource(SENSOR, buffer, Counter()),
        Journal(tmp_path, [{}], clock),
        reads_ahead=False,
        in_flight=20,
        clock=clock,
    )
    source.select(ColumnSelection(("1",), DEFAULTS))
    for wait in (journalled.SYNC_S, 0, 0):
        send_ten()
        clock.ticks += wait
        assert all(acknowledged.acquire(timeout=150) for _ in range(10))
    source.close(all_stored=True)


def test_a_full_disk_stops_no_rows(tmp_path, monkeypatch, caplog):
    clock = SetClock()
    written = Journal(tmp_path, [{}], clock)
    written.append(row(0, clock), [])
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *_: 0)
        assert all(written.append(row(number, clock), []) for number in (1, 2))
    written.append(row(3, clock), [])
    written.close(keep_rows=True)
    assert "No space left" in caplog.text
    assert recovered(tmp_path) == [0, 3]


def test_after_a_kill_each_consumer_has_each_row_once_and_the_reader_sees_the_break(released, pi):
    def send(seconds):
        port.send("time,x,y,z\n" + "".join(f"{T0 + s},{s},0,0\n" for s in seconds))

    def archived():
        return Outbox(pi.state).load(ArchiveProgress) or ArchiveProgress()

    port, kept = Port(pi.path(".tty")), pi.path(".kept")
    settings = {
        "source": {"serial": {"port": port.link.name}},
        "record": {"folder": kept.name, "channels": ["x"]},
        "archive": {"max_error": 0, "every": 0.2, "cell_bytes": 1024},
    }
    pi.configure(**settings, uplink={"max_delay": 0.2})
    pi.start()
    port.wait_for(pi)
    pi.until(lambda: "using release" in pi.log)
    send(range(40))
    pi.until(lambda: pi.progress.windows == 4)  # the requests are ahead of the others
    pi.stop(signal.SIGKILL)
    pi.configure(**settings)
    for run, seconds in enumerate([range(100, 124), range(200, 216)], 2):
        pi.start()
        port.wait_for(pi, run)
        send(seconds)
        pi.until(lambda last=T0 + seconds[-1]: pi.answers[-1]["time"] == last)
        pi.stop(signal.SIGKILL if run == 2 else signal.SIGTERM)
    assert not list((pi.state / "journal").iterdir())
    pi.start()
    pi.until(lambda: archived().sent == archived().segments and not pi.queue)
    pi.stop()
    port.unplug()

    everything = [*range(40), *range(100, 124), *range(200, 216)]
    files = sorted(kept.iterdir())
    assert [x for file in files for [x] in read_table(file).numbers(["x"])] == everything
    ends = pi.read().sort("window")["time"].dt.epoch("s") - T0
    assert ends.to_list() == [15, 23, 31, 39, 115, 123, 215]
    engineer = released.grant(f"{pi.name}-engineer", "role:owner")
    assert engineer.signal([pi.name])["x"].to_list() == everything
    first, second = map(str, engineer.unread)
    assert "between 2023-11-14T22:13:59Z and 2023-11-14T22:15:00Z" in first
    assert "between 2023-11-14T22:15:23Z" in second


def test_pushed_rows_outlast_a_program_that_does_not_close_its_agent(pi, tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    with hf.Agent(pi.path(".bundle"), tmp_path / "state") as agent:
        assert len(agent.push(rows)) == 4
        shutil.copytree(tmp_path / "state/journal", tmp_path / "cut/journal")
    with hf.Agent(pi.path(".bundle"), tmp_path / "cut") as agent:
        assert [answer.row for answer in agent.push(rows[:16])] == [1]
    assert len(pi.read()) == 4 + 4 + 1


@pytest.fixture
def archiver(released, pi, tmp_path):
    def make(clock, **settings):
        (outbox := Outbox(tmp_path)).open()
        sealer = Sealer(DeviceBundle.load(pi.path(".bundle")), None, outbox.add_key)
        chosen = ArchiveSettings(max_error=0, **settings)
        made = Archiver(chosen, tmp_path, outbox, sealer, Counter(), clock)
        made.use(released.release)
        return made

    return make


def test_times_from_before_the_clock_was_set_are_corrected_everywhere(released, archiver, tmp_path):
    clock = SetClock()
    clock.boot = 0
    archive = archiver(clock)
    recorder = Recorder(RecordingSettings(tmp_path / "kept", ("x",)), clock)
    written = Journal(tmp_path / "journal", [{}], clock)
    for clock.ticks in range(30):
        if clock.ticks == 10:  # some are on disk already, and some in memory
            archive.flush()
            recorder.flush()
        clock.boot = T0 * (clock.ticks >= 20)
        readings = written.append(row(clock.ticks, clock), [])
        archive.add(readings)
        recorder.add(readings)
    archive.flush()
    recorder.flush()
    written.close(keep_rows=True)

    files = sorted((tmp_path / "kept").iterdir())
    spooled = map(Segment.from_bytes, spooled_segments(tmp_path, released.owner))
    for times in (
        [segment.rows(jit=False)[1] / 1e6 for segment in spooled],
        [read_table(file).numbers(["arrival"])[:, 0] for file in files],
        [each.times / 1e6 for each in Journal(tmp_path / "journal", [{}], clock).recovered()],
    ):
        assert (np.concatenate(times) - T0).tolist() == list(range(30))


def test_a_reader_sees_what_a_full_spool_has_dropped(released, pi, monkeypatch):
    def no_room_for_signal(spool, limit, trim=storage.Spool.trim):
        return trim(spool, 0 if limit == 200e6 else limit)

    values = np.random.default_rng(0).normal(size=(300, 3))
    monkeypatch.setattr(archiver_module, "SEGMENT_ROWS", 100)
    monkeypatch.setattr(storage.Spool, "trim", no_room_for_signal)
    with hf.Agent(pi.path(".bundle"), archive={"max_error": 10, "every": 86_400}) as agent:
        agent.push(values, T0 + np.arange(len(values)))
    engineer = released.grant(f"{pi.name}-engineer", "role:owner")
    with hf.Agent(pi.path(".bundle"), archive={"max_error": 10, "every": 0.1}):
        pi.until(lambda: len(engineer.signal([pi.name])))
    [loss] = engineer.unread
    assert "signal is missing before 2023-11-14T22:16:40Z" in str(loss)


@pytest.mark.parametrize("packed", [False, True])
def test_the_end_of_a_file_that_was_rotated_during_a_stop_is_read(pi, packed):
    def rotate(name, age):
        old = pi.data.rename(pi.data.with_name(f"{pi.data.name}.{name}"))
        if packed:
            text = old.read_bytes()
            old.unlink()
            (old := old.with_name(f"{old.name}.gz")).write_bytes(gzip.compress(text))
        os.utime(old, (T0 - age, T0 - age))

    def begin(seed, windows):
        pi.data.write_text("x,y,z\n" + pi.lines(SCHEMA.hop * (windows + 1), seed))

    begin(1, windows=5)
    rotate("3", age=3)
    begin(2, windows=2)
    pi.run_once()
    pi.grow(3)
    rotate("2", age=2)
    begin(3, windows=2)
    rotate("1", age=1)
    begin(4, windows=1)
    pi.run_once()
    assert [answer["row"] for answer in pi.answers] == [1, 9, 17, 25, 33, 1, 9, 1]
    assert pi.progress.windows == 8


def test_a_serial_port_is_opened_again_after_a_terminal_error(tmp_path, monkeypatch):
    def lines(_):
        if not failed:
            failed.append(True)
            raise termios.error(5, "Input/output error")
        yield b"x\n1\n"
        threading.Event().wait()

    failed = []
    monkeypatch.setattr(serial_port, "_whole_lines", lines)
    source = serial_port.open_serial(Serial(tmp_path), Counter(), SYSTEM_CLOCK)
    source.select(ColumnSelection(("x",), DEFAULTS))
    assert source.read(timeout_s=150).values.tolist() == [[1]]
