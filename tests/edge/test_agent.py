"""`hf.Agent`, against a real cloud."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.data.options import ReadOptions
from hushfleet.ml.job_file import TrainingTable
from hushfleet.support.clock import Clock
from hushfleet.transport import Link, mutual_tls
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.periods import Period
from hushfleet_edge.uplink.sealing import KEY_LIFETIME_S
from hushfleet_owner import releases
from hushfleet_owner.training import train
from hushfleet_protos.releases_pb2 import SignedRelease
from simulated import SkippingClock
from support import JOB_CONFIG, SCHEMA, Fleet, write_site

T0 = 1_700_000_000
TIMEOUT_S = 150  # only a failure waits this long


def agent_of(pi, **options):
    no_beat = {"max_delay": 86_400, "report_every": 86_400, "events": {"silence": 0}}
    return hf.Agent(pi.path(".bundle"), **{"release_timeout": TIMEOUT_S} | no_beat | options)


def noise(rows):
    return np.random.default_rng(0).normal(size=(rows, 3)).round(3)


def deliver(pi, agent):
    """Close the agent once the cloud has all of it, and return what a reader then sees."""
    agent.close(timeout=TIMEOUT_S)
    assert agent.backlog == 0
    return pi.read().sort("window")


def scores(answers):
    return [answer.anomaly for answer in answers]


def children():
    """The ids of this process's children, with those that have ended and are not yet reaped."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{os.getpid()}\n" in path.read_text():
                found.add(path.parent.name)
    return found


@pytest.fixture
def roll_out(released):
    """Roll out the first release again, with another schema, and return its version."""

    def publish(**schema):
        job_config = replace(JOB_CONFIG, data=replace(SCHEMA, **schema))
        with Link(released.owner.admin) as cloud:
            version = released.owner.next_version(cloud, "release")
            made = replace(released.release, version=version, job_config=job_config)
            cloud.releases.Publish(SignedRelease(release=released.owner.sign(made)))
        releases.switch(released.owner, version)
        return version

    yield publish
    releases.switch(released.owner, released.release.version)


def test_it_answers_as_edge_run_does_however_the_rows_are_cut(released, pi):
    values = noise(400)
    values[[3, 40], 0], values[50], values[70, 1] = np.nan, 99, np.inf
    seconds = T0 + np.r_[0:150, 1000:1250] / 4
    frame = pl.DataFrame(values, list("xyz")).with_columns(timestamp=seconds)
    frame.write_csv(pi.data)
    pi.configure(source={"files": [pi.data.name]})
    pi.run_once()
    expected, expected_cloud = pl.DataFrame(pi.answers), pi.read().sort("window")

    for cuts in ([], range(1, 400), sorted(np.random.default_rng(1).integers(0, 400, 30))):
        other = type(pi)(released)
        with agent_of(other) as agent:
            answers, pushed = [], 0
            for rows, times in zip(np.split(values, cuts), np.split(seconds, cuts), strict=True):
                new = agent.push(rows, times)
                assert all(pushed < a.row + SCHEMA.window - 1 <= pushed + len(rows) for a in new)
                answers, pushed = answers + new, pushed + len(rows)
            cloud = deliver(other, agent)
        assert all(isinstance(answer, hf.LocalAnswer) for answer in answers)
        local = pl.DataFrame(msgspec.to_builtins(answers))
        exact = "window", "time", "row", "label", "alert"
        assert local.select(exact).equals(expected.select(exact))
        np.testing.assert_allclose(local["anomaly"], expected["anomaly"], atol=1e-4)
        np.testing.assert_allclose(local["confidence"], expected["confidence"], atol=1.1e-3)
        assert cloud.select("window", "time").equals(expected_cloud.select("window", "time"))
        ours, theirs = (each.select("^score.*$") for each in (cloud, expected_cloud))
        np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_each_form_of_rows_and_of_times_means_the_same(pi):
    values, steps = noise(16), np.arange(16)
    values[5, 1] = np.nan
    named = pl.DataFrame({"note": ["a"] * 16, "Z": values[:, 2], "x": values[:, 0]})
    named = named.with_columns(y=pl.Series(values[:, 1], nan_to_null=True))
    with_none = [[None if np.isnan(value) else value for value in row] for row in values]
    masked = np.ma.array(np.nan_to_num(values, nan=5), mask=np.isnan(values))

    def stamps(start):
        return (start + steps).astype("datetime64[s]").astype("datetime64[ns]")

    def datetimes(start, zone):
        return [datetime.fromtimestamp(start + step, zone) for step in steps.tolist()]

    forms = [
        lambda t: agent.push(values, t + steps),
        lambda t: agent.push(with_none, stamps(t)),
        lambda t: agent.push(masked, datetimes(t, timezone(timedelta(hours=5)))),
        lambda t: agent.push(named, [d.replace(tzinfo=None) for d in datetimes(t, UTC)]),
        lambda t: agent.push(named.with_columns(at=pl.Series(datetimes(t, UTC)))),
        lambda t: [a for n in range(16) for a in agent.push(tuple(values[n]), float(t + n))],
    ]
    with agent_of(pi, gap=10) as agent:
        assert agent.channels == ("x", "y", "z")
        answers = [answer for n, push in enumerate(forms) for answer in push(T0 + 100 * n)]
    assert [answer.time for answer in answers] == [T0 + 100 * n + 15 for n in range(len(forms))]
    assert len(set(scores(answers))) == 1


def test_bad_input_is_named_and_takes_no_rows(pi):
    good, frame = noise(4), pl.DataFrame(noise(4), list("xyz"))
    times = pl.Series([datetime(2024, 1, 1)] * 4)
    with agent_of(pi) as agent:
        assert agent.push(noise(12)) == agent.push([]) == agent.push(frame.clear()) == []
        for rows, when, cause in [
            (good.T, None, r"shape \(3, 4\).*x, y, z"),
            (good[None], None, "shape"),
            (None, None, "shape"),
            ([[1, 2, 3], [1, 2]], None, "rows of one length"),
            ([["a", "b", "c"]], None, "real numbers"),
            ({"x": 1, "y": 2, "z": 3}, None, "real numbers"),
            (good * 1j, None, "real numbers"),
            (frame.drop("y"), None, "no column 'y'"),
            (frame.with_columns(y=pl.lit("a")), None, "'y' holds String"),
            (frame.with_columns(X=1), None, "2 columns are named 'x'"),
            (frame.with_columns(a=times, b=times), None, "'a' and 'b' each hold times"),
            (good, [T0] * 3, "4 rows, and the times"),
            (good, T0, "4 rows, and the times"),
            (good, [T0 * 1000] * 4, "milliseconds"),
            (good, ["noon"] * 4, "a str is not a time"),
        ]:
            with pytest.raises(hf.InputError, match=cause):
                agent.push(rows, when)
        [answer] = agent.push(good)
        assert (answer.window, answer.row) == (0, 1)
    with pytest.raises(hf.InputError, match="is closed"):
        agent.push(good)
    agent.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_delay": 0}, "max_delay"),
        ({"queue_mb": "big"}, "queue_mb"),
        ({"gap": -1}, "gap"),
        ({"channels": "xyz"}, "channels"),
        ({"archive": {"max_eror": 1}}, "Did you mean max_error"),
        ({"training": "absent"}, "absent"),
        ({"state": 3}, "must be a path"),
    ],
)
def test_a_wrong_keyword_is_named(released, options, cause):
    bundle = released.folder / "keywords.bundle"
    if not bundle.exists():
        released.enroll("keywords")
    with pytest.raises(hf.InputError, match=cause):
        hf.Agent(bundle, **options)


def test_it_keeps_its_delay_and_renews_its_key_while_nothing_is_pushed(pi):
    clock, links = SkippingClock(), []

    def transport(credentials):
        links.append(credentials.name)
        return mutual_tls(credentials)

    with agent_of(pi, max_delay=3000, clock=clock, transport=transport) as agent:
        agent.push(noise(24))
        assert not pi.progress.windows
        clock.skipped += 3000
        pi.until(lambda: pi.status.records == 2)  # a report, and a request
        first = Outbox(pi.state).load(Period)
        agent.push(noise(8))
        clock.skipped += KEY_LIFETIME_S
        pi.until(lambda: pi.status.records == 4)
        assert Outbox(pi.state).load(Period).secret_key != first.secret_key
    assert pi.read()["window"].to_list() == [0, 1, 2]
    assert set(links) == {pi.name}


def test_nothing_is_lost_while_the_cloud_is_away_and_a_restart_carries_on(pi, cable, full):
    with agent_of(pi) as agent:
        answers = agent.push(noise(24))
        with pytest.raises(hf.InputError, match="another agent"):
            agent_of(pi)
        cable.cut()
    with agent_of(pi, release_timeout=0) as agent:
        answers += agent.push(noise(SCHEMA.hop * (full + 3)))
    assert agent.backlog == 3
    cable.plugged = True
    with agent_of(pi) as agent:
        answers += agent.push(noise(16))
        frame = deliver(pi, agent)
    assert frame["window"].to_list() == [a.window for a in answers] == list(range(full + 5))
    np.testing.assert_allclose(frame["anomaly"], scores(answers), atol=1e-5)


def test_a_new_release_finds_its_channels_by_name(released, pi, roll_out, caplog):
    values = noise(16)
    with agent_of(pi, gap=1e3) as agent:
        [turned] = agent.push(values[:, ::-1], T0 + np.arange(16))
        other_columns = roll_out(channels=("x", "y", "w"))
        pi.until(lambda: f"release {other_columns} is not used" in caplog.text)
        version = roll_out(channels=("z", "y", "x"), read=ReadOptions(missing=(-200,)))
        pi.until(lambda: agent.release == version)
        [same] = agent.push(values, 2 * T0 + np.arange(16))
        assert same.anomaly == turned.anomaly

        marked, absent = values.copy(), values.copy()
        marked[3, 0], absent[3, 0] = -200, np.nan
        pair = agent.push(marked, 3 * T0 + np.arange(16))
        pair += agent.push(absent, 4 * T0 + np.arange(16))
        assert pair[0].anomaly == pair[1].anomaly
        assert marked[3, 0] == -200
        frame = deliver(pi, agent)
    assert frame["release"].to_list() == [released.release.version] + [version] * 3


def test_before_the_first_release_a_push_says_why_and_can_be_repeated(pi, tmp_path):
    with Fleet(tmp_path) as fleet:
        young = type(pi)(fleet)
        fleet.stop("cloud")
        with agent_of(young, release_timeout=0.2) as agent:
            with pytest.raises(hf.Unreachable, match="no rows were taken"):
                agent.push(noise(16))
            agent.close(timeout=0)
        fleet.start_cloud()
        with agent_of(young, release_timeout=0.2) as agent:
            young.until(lambda: young.status.connected)

            def hint():
                with pytest.raises(hf.CloudError, match="no release has come") as raised:
                    agent.push(noise(16))
                return raised.value.hint

            young.until(lambda: "Have the owner release" in hint())
            fleet.release_untrained()
            young.until(lambda: agent.release)
            assert [(a.window, a.row) for a in agent.push(noise(16))] == [(0, 1)]


def test_it_archives_and_leaves_the_process_as_it_found_it(released, pi, new_interpreters):
    def settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, logging.getLogger("hushfleet_edge").level, logging.root.handlers[:]

    reader = released.grant(f"{pi.name}-owner", "role:owner")
    values = np.c_[noise(300), np.arange(300)]
    archive = {"max_error": {"x": 0.01, "count": 0}, "every": 0.1}
    before, threads, processes = settings(), set(threading.enumerate()), children()
    with agent_of(pi, channels=["x", "y", "z", "count"], archive=archive) as agent:
        agent.push(values, T0 + np.arange(300))
        assert settings() == before
    assert children() <= processes
    assert not [each for each in threading.enumerate() if each.name.startswith("hushfleet")]
    pi.until(lambda: set(threading.enumerate()) <= threads)

    with agent_of(pi, archive=archive):
        pi.until(lambda: len(reader.signal([pi.name])) == 300)
    archived = reader.signal([pi.name])
    assert archived["count"].to_list() == list(range(300))
    np.testing.assert_allclose(archived["x"], values[:, 0], atol=0.01)


def test_a_failure_in_its_thread_is_raised_and_hangs_nothing(pi):
    class Broken(Clock):
        armed = False

        def monotonic(self):
            if self.armed and threading.current_thread().name == "hushfleet-agent":
                raise MemoryError("no more")
            return super().monotonic()

    with agent_of(pi, clock=(clock := Broken())) as agent:
        agent.push(noise(16))
        clock.armed = True
        for _ in range(2):
            with pytest.raises(MemoryError):
                agent.push(noise(8))
    assert pi.progress.windows == 1


SCRIPT = """
import asyncio, ctypes, os, signal, sys, threading
import numpy as np
import hushfleet as hf

print("started", flush=True)
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and print(args[1]))

async def main():
    with hf.Agent(sys.argv[1], state="state", release_timeout=150) as agent:
        agent.push(np.zeros((16, 3)))
        os.chdir("/")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            while True:
                last = agent.push(np.ones((8, 3)))[-1].window
        except KeyboardInterrupt:
            print(last)
        agent.close(timeout=150)

asyncio.run(main())
assert not {"torch", "polars"} & set(sys.modules)
"""


def test_an_unguarded_script_with_an_event_loop_loses_nothing_to_ctrl_c(pi, tmp_path):
    (tmp_path / "sense.py").write_text(SCRIPT)
    command = [sys.executable, "sense.py", pi.path(".bundle")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("started") == 1
    assert "mallopt" not in done.stdout
    last = int(done.stdout.split()[-1])
    windows = pi.read()["window"].sort().to_list()
    assert windows in (list(range(last + 1)), list(range(last + 2)))  # a push may be under way


def test_agents_take_part_in_training(pi, tmp_path, new_interpreters):
    site = write_site(tmp_path / 'a "site"', seed=0, rows=120)
    job_config = replace(JOB_CONFIG, training=TrainingTable(rounds=1, steps=1).signed())
    with Fleet(tmp_path) as fleet:
        processes = children()
        agents = [agent_of(type(pi)(fleet), training=site) for _ in range(3)]
        try:
            model = train(fleet.owner, job_config, lambda report: None)
        finally:
            for agent in agents:
                agent.close(timeout=0)
        assert children() <= processes
    assert [report.devices for report in model.rounds] == [3]
