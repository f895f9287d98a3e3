"""A fleet that version 0.1.0 made carries on under today's code, with none of its files edited.

make_fleet.py tells what the fleet has been through. Each home has two days of answers in the cloud.
Its third day is queued on home-1 and home-2, and waits for a worker in the case of home-3.
Release 2 is a retrained cloud stage of release 1, and release 3 is a regression on trial at a pump.
"""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
import tomllib
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
import tomli_w
from polars.testing import assert_frame_equal

import hushfleet as hf
from hushfleet_cli.demo.machines import Machines
from support import ROOT, hushfleet, json_lines

SAMPLE = ROOT / "tests/stored/0.1.0-fleet"
CLOUD_HOST, CLOUD_PORT = "127.54.35.26", 17450  # where the bundles point, on loopback
RELEASED_COMMIT = "5435260"
RELEASED_PACKAGES = "protos", "core", "edge", "cli"
HOMES = ("home-1", "home-2", "home-3")
SCORES = "score:rest", "score:walk", "score:run"
MAX_SCORE_ERROR, RETRAINED_ERROR = 0.01, 0.04
PATIENCE_S = 240  # only a failure waits this long

pytestmark = pytest.mark.timeout(1200)  # a test may wait for another run's turn at the address


class StoredFleet(Machines):
    """The fleet in the working folder."""

    def __init__(self):
        super().__init__(Path.cwd())

    def start_cloud(self, data="cloud-data"):
        self.start("cloud", "cloud", "serve", "--data", data, "--workers", 1)
        self.until(self._serves, "the cloud")

    def start_agents(self, *names):
        for name in names:
            self.start(name, "edge", "run", f"{name}.toml")
        self.await_connection(*names)

    def await_connection(self, *names):
        def connected():
            return set(engineer().fleet().filter("connected")["device"]) >= set(names)

        self.until(connected, "the devices")

    def until(self, done, what):
        self.wait(done, what, PATIENCE_S)

    def settle(self):
        self.until(lambda: not engineer().fleet()["waiting"].sum(), "answers")

    def await_release(self, version):
        def taken_up():
            return (engineer().fleet()["release"] == version).sum() == len(HOMES)

        self.until(taken_up, f"release {version}")

    def _serves(self):
        with contextlib.suppress(hf.CloudError):
            return not engineer().fleet().is_empty()
        return False


@contextlib.contextmanager
def turn_at_the_address():
    """Hold the port after the cloud's, so that test runs on one machine take turns."""
    with socket.socket() as token:
        while True:
            with contextlib.suppress(OSError):
                token.bind((CLOUD_HOST, CLOUD_PORT + 1))
                break
            time.sleep(0.5)
        yield


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the sample, as the working folder. The devices name their files from there."""
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "fleet"))
    monkeypatch.setenv("HUSHFLEET_PASSPHRASE", "throwaway")


@pytest.fixture
def fleet(folder):
    with turn_at_the_address(), StoredFleet() as machines:
        yield machines


def engineer():
    return hf.Reader("engineer.bundle")


def status():
    return json.loads(hushfleet("status", "--json").stdout)


def expected(name):
    """What version 0.1.0 read: "stored/..." as it left the fleet, "delivered/..." a day later."""
    return pl.read_parquet(SAMPLE / f"expected/{name}.parquet")


def assert_same(found, wanted, tolerance=0):
    """Later versions may add columns."""
    assert not wanted.is_empty()
    assert_frame_equal(found.select(wanted.columns), wanted, abs_tol=tolerance, rel_tol=0)


def before(day, frame, column="time"):
    return frame.filter(pl.col(column).dt.day() < day)


def on(day, frame):
    return frame.filter(pl.col("time").dt.day() == day)


def assert_history_reads_the_same():
    reader = engineer()
    assert_same(before(3, reader.answers(release=1)), expected("stored/first-release"))
    assert_same(before(3, reader.answers()), expected("stored/answers"))
    assert_same(before(3, reader.daily(), "day"), expected("stored/daily"), tolerance=1e-9)
    assert_same(before(3, reader.signal()), expected("stored/signal"))


def assert_the_third_day_arrives(fleet):
    answers, signal = expected("delivered/answers"), expected("delivered/signal")
    fleet.until(lambda: len(engineer().signal()) >= len(signal), "the spool and the queued cells")
    fleet.until(lambda: len(engineer().answers()) >= len(answers), "the queued records")
    reader = engineer()
    assert_same(reader.signal(), signal)
    assert not reader.unread
    # These are worked out by today's cloud, so they may differ within the release's error.
    assert_same(reader.answers(), answers.drop("answer"), tolerance=2 * MAX_SCORE_ERROR)
    assert not reader.unread
    assert_same(reader.daily(), expected("delivered/daily"), tolerance=2 * MAX_SCORE_ERROR)


def repeat_the_third_day(day):
    """Give home-1 the same readings on a later day."""
    third = pl.read_csv("sensed/home-1/day-3.csv")
    later = third.with_columns(pl.col("timestamp") + 86_400 * (day - 3))
    later.write_csv(f"sensed/home-1/day-{day}.csv")


def answer_the_third_day_again(fleet, day):
    fleet.stop("home-1")
    repeat_the_third_day(day)
    local = json_lines(hushfleet("edge", "run", "home-1.toml", "--once").stdout)
    fleet.start_agents("home-1")
    fleet.settle()
    answers = on(day, engineer().answers(["home-1"]))
    assert answers["window"].to_list() == [answer["window"] for answer in local] != []
    return answers


def assert_it_rescores(fleet):
    """The command that was cut off is given again, and its cloud stage runs on all of history."""
    model = hushfleet("train", "jobs/pending.toml", "--cloud-stage-only", "--json").stdout
    assert json.loads(model)["rounds"][-1]["devices"] == len(HOMES)
    hushfleet("release", "--allow-error", RETRAINED_ERROR)
    hushfleet("rescore")
    fleet.await_release(4)
    fleet.settle()
    rescored = engineer().answers(HOMES)
    delivered = expected("delivered/answers").filter(pl.col("device").is_in(HOMES))
    assert_same(rescored, delivered.select("device", "window", "time", "anomaly"))
    assert set(rescored["release"]) == {4}

    # Stored latents score as fresh ones do. A day's first answer also reads the day before.
    fresh = answer_the_third_day_again(fleet, day=4)
    stored = on(3, rescored.filter(device="home-1"))
    assert_same(stored[1:], fresh[1:].select(SCORES), tolerance=2 * RETRAINED_ERROR)


def assert_it_trains_a_better_model(fleet):
    job = tomllib.loads(Path("jobs/first.toml").read_text())
    longer = job | {"training": {"rounds": 8, "steps": 40}}
    Path("jobs/longer.toml").write_text(tomli_w.dumps(longer))
    model = json.loads(hushfleet("train", "jobs/longer.toml", "--json").stdout)
    assert [report["devices"] for report in model["rounds"]] == [len(HOMES)] * 8
    assert model["incumbent_validation"]
    hushfleet("release")
    fleet.await_release(5)

    answers = answer_the_third_day_again(fleet, day=5)
    assert set(answers["release"]) == {5}
    in_each_third = answers["answer"].gather([4, 14, 24])
    assert in_each_third.to_list() == ["rest", "walk", "run"]


def test_the_locked_owners_folder_and_its_ledger(folder, monkeypatch):
    actions = json_lines(hushfleet("audit", "--offline", "--json").stdout)
    wanted = json_lines(Path("expected/actions.jsonl").read_text())
    assert [{name: action[name] for name in wanted[0]} for action in actions] == wanted
    assert "erase gone" in [action["what"] for action in actions]

    monkeypatch.setenv("HUSHFLEET_PASSPHRASE", "another")
    assert "passphrase" in hushfleet("audit", "--offline", check=False).stderr


def test_members_keep_their_standing(fleet):
    fleet.start_cloud()
    found = status()
    assert (found["release"], found["trial"], found["generation"]) == (2, 3, 2)
    records = {device["device"]: device["records"] for device in found["devices"]}
    assert [name for name, count in records.items() if not count] == ["gone"]

    audited = hf.Reader("inspector.bundle").answers()
    opted_in = expected("stored/answers").filter(device="home-1")
    assert_same(before(3, audited), opted_in.select("device", "window", "time", *SCORES))
    with pytest.raises(hf.CloudError, match="revoked"):
        hf.Reader("leaver.bundle").answers()

    # The last renewal was carried by hand, and to home-3 alone.
    hushfleet("edge", "run", "home-2.toml", "--once")
    hushfleet("edge", "run", "home-3.toml", "--once")
    lagging = {device["device"]: device["lagging"] for device in status()["devices"]}
    assert (lagging["home-2"], lagging["home-3"]) == (True, False)

    # Issued keys that did not open would be issued and written again.
    issued = {path: path.read_bytes() for path in Path("owner/issued").iterdir()}
    hushfleet("renew")
    assert {path: path.read_bytes() for path in issued} == issued
    assert_history_reads_the_same()


def test_a_tuned_plan_and_a_withheld_model_are_released(fleet):
    fleet.start_cloud()
    assert "uses the plan that `tune` chose" in hushfleet("release").stderr
    Path("owner/withheld-model").replace("owner/model")
    assert json.loads(hushfleet("release", "--json").stdout)["version"] == 5
    assert status()["rounds"] == 1


def test_a_machine_profile_is_tuned_for(folder):
    options = "--profile", "files/machine.profile", "--goal", "device-time", "--budget", 100
    assert json.loads(hushfleet("tune", *options, "--json").stdout)["score"] > 0


def test_superlink_job_files(folder):
    waiting = "train", "jobs/first.toml", "--superlink", "jobs/waiting.checkpoint"
    assert "had expired" in hushfleet(*waiting).stderr  # as does any job that names no expiry
    assert "has not ended" in hushfleet(*waiting, check=False).stderr
    ended = "train", "jobs/cloud-stage.toml", "--superlink", "jobs/ended.checkpoint"
    model = json.loads(hushfleet(*ended, "--cloud-stage-only", "--json").stdout)
    assert [report["devices"] for report in model["rounds"]] == [3, 3]


def test_devices_remember_the_privacy_that_they_spent(fleet):
    fleet.start_cloud()
    fleet.start_agents(*HOMES)
    assert "budget" in hushfleet("train", "jobs/private.toml", check=False).stderr


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_fleet_carries_on(database, request):
    url = request.getfixturevalue("postgres") if database == "postgresql" else None
    fleet = request.getfixturevalue("fleet")
    if url:
        hushfleet("cloud", "backup", "cloud.backup")
        hushfleet("cloud", "restore", "cloud.backup", "--data", url)
        fleet.start_cloud(url)
        hushfleet("renew")
    else:
        fleet.start_cloud()
    assert_history_reads_the_same()

    fleet.start_agents(*HOMES)
    assert_the_third_day_arrives(fleet)
    assert [Path(f"{name}.out").read_text() for name in HOMES] == [""] * 3  # no file is read again
    assert_it_rescores(fleet)
    assert_it_trains_a_better_model(fleet)

    reader = engineer()
    windows = reader.answers(["home-1"])["window"]
    assert windows.to_list() == list(range(len(windows)))
    assert not reader.unread
    assert_same(before(3, reader.answers(release=1)), expected("stored/first-release"))


@pytest.fixture
def released_code(tmp_path):
    """The environment in which Python runs version 0.1.0, unpacked from git's history."""
    command = "git", "-C", ROOT, "archive", RELEASED_COMMIT, *RELEASED_PACKAGES
    archive = subprocess.run(command, capture_output=True) if shutil.which("git") else None
    if not archive or archive.returncode:
        pytest.skip(f"needs commit {RELEASED_COMMIT} in the repository's history")
    code = tmp_path / "released"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as packed:
        packed.extractall(code, filter="data")
    path = os.pathsep.join(str(code / package) for package in RELEASED_PACKAGES)
    environment = os.environ | {"PYTHONPATH": path}
    where = sys.executable, "-c", "import hushfleet_edge; print(hushfleet_edge.__file__)"
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(code))
    return environment


@contextlib.contextmanager
def released_agent(name, environment):
    command = sys.executable, "-m", "hushfleet_cli", "edge", "run", f"{name}.toml"
    with (
        Path(f"{name}.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=log) as agent,
    ):
        try:
            yield
        finally:
            agent.kill()


def test_a_device_that_is_not_upgraded_delivers_but_does_not_train(released_code, fleet):
    fleet.start_cloud()
    hushfleet("enroll", "home-4", "--read", "role:physio")
    Path("home-4.toml").write_text('bundle = "home-4.bundle"\ntraining.data = "labelled/home-1"')
    repeat_the_third_day(day=4)
    with released_agent("home-1", released_code):
        fleet.start_agents("home-2", "home-3", "home-4")
        fleet.await_connection("home-1")
        [warning] = [each for each in status()["warnings"] if "upgrade" in each.lower()]
        assert re.findall(r"home-\d", warning) == ["home-1"]

        model = json.loads(hushfleet("train", "jobs/cloud-stage.toml", "--json").stdout)
        assert [report["devices"] for report in model["rounds"]] == [3, 3]
        assert "joining job" not in Path("home-1.log").read_text()

        # The third day was in its queue, and the fourth it has sealed just now.
        third = on(3, expected("delivered/answers").filter(device="home-1"))
        signal = on(3, expected("delivered/signal").filter(device="home-1"))
        reader, since = engineer(), {"devices": ["home-1"], "start": datetime(2026, 3, 3)}
        fleet.until(lambda: len(reader.signal(**since)) == 2 * len(signal), "its signal")
        fleet.until(lambda: len(reader.answers(**since)) == 2 * len(third), "its answers")
    answers, error = reader.answers(**since), 2 * MAX_SCORE_ERROR
    assert_same(on(3, answers), third.select("window", "time", *SCORES), tolerance=error)
    assert_same(on(4, answers)[1:], third[1:].select(SCORES), tolerance=error)
    assert_same(on(3, reader.signal(**since)), signal)
