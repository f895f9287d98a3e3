"""`hf.Fleet` and `hf.Client`, against a real cloud."""

import asyncio
import json

import grpc
import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import hushfleet as hf
import support
from hushfleet.data.options import ReadOptions
from hushfleet.ml import cloud_plan
from hushfleet.support.clock import Clock
from hushfleet.transport import mutual_tls
from hushfleet_cloud.store import Store, tables
from hushfleet_reader import client
from support import hushfleet, write_site


class SetClock(Clock):
    seconds = 0.0

    def now(self):
        return super().now() + self.seconds

    def monotonic(self):
        return self.seconds


class Spy(grpc.UnaryUnaryClientInterceptor, grpc.StreamUnaryClientInterceptor):
    """A transport that notes each connection and call."""

    def __init__(self):
        self.calls = []

    def __call__(self, credentials):
        self.calls.append("connect")
        return grpc.intercept_channel(mutual_tls(credentials), self)

    def intercept_unary_unary(self, proceed, details, request):
        self.calls.append(details.method.rpartition("/")[2])
        return proceed(details, request)

    intercept_stream_unary = intercept_unary_unary

    def taken(self):
        calls, self.calls = self.calls, []
        return calls


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with support.Fleet(tmp_path_factory.mktemp("python")) as running:
        running.release = running.release_untrained()
        yield running


@pytest.fixture
def owner(running):
    return hf.Fleet(running.folder / "owner")


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3))


def test_members_come_and_go_beside_the_commands(running, owner):
    bundle = owner.enroll("a", read="role:physio")
    assert bundle == running.folder / "a.bundle"
    hushfleet("enroll", "b", "--read", "role:physio", cwd=running.folder)
    (running.folder / "more.csv").write_text("name,read\nc,\nd,role:other\n")
    assert list(owner.enroll_from(running.folder / "more.csv", read="role:physio")) == ["c", "d"]
    assert {"a", "b", "c", "d"} <= {device.device for device in owner.status().devices}

    reader = hf.Reader(owner.grant("r", "role:physio", ["site:x"]))
    assert reader.answers().is_empty()
    done = owner.revoke("r", "d")
    assert (done.revoked, done.new_keys) == (["r", "d"], True)
    assert (owner.revoke("r").new_keys, owner.status().generation) == (False, done.generation)
    with pytest.raises(hf.CloudError, match="revoked"):
        reader.answers()
    assert "d" not in owner.renew()
    assert owner.erase("a") == 0
    assert any(event.what == "erase a" for event in owner.audit())
    assert owner.rescore() == (1, 0, [])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fleet: fleet.enroll("x"), "read policy"),
        (lambda fleet: fleet.enroll("../x", read="a"), "cannot be a name"),
        (lambda fleet: fleet.grant("x"), "either attributes or"),
        (lambda fleet: fleet.train(3), "TOML file, or a dict"),
        (lambda fleet: fleet.train({"dat": {}}), "Did you mean data"),
        (lambda fleet: fleet.train({"data": {"channels": ["x"], "label": "y"}}, epsilon=0), "0.2"),
        (lambda fleet: fleet.release(3), "a model is from"),
        (lambda fleet: fleet.release(to="nobody"), "no device named 'nobody'"),
        (lambda fleet: fleet.use_release(0), "whole number from 1"),
    ],
)
def test_a_call_that_cannot_be_meant_changes_nothing(owner, call, cause):
    before = owner.audit(offline=True)
    with pytest.raises(hf.InputError, match=cause):
        call(owner)
    assert owner.audit(offline=True) == before


def test_a_locked_fleet_never_prompts_and_a_missing_cloud_is_typed(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("getpass.getpass", lambda *_: pytest.fail("it prompted"))
    news = []
    address = str(support.free_address())
    fleet = hf.Fleet.create(tmp_path / "o", cloud=address, passphrase="pw", progress=news.append)
    assert (tmp_path / "cloud.bundle").exists()
    with pytest.raises(hf.InputError, match="have a passphrase"):
        hf.Fleet(tmp_path / "o")
    fleet.enroll("pi", read="role:a")
    assert "did not answer" in str(*news)
    with pytest.raises(hf.Unreachable):
        fleet.status()
    (tmp_path / "file").touch()
    with pytest.raises(hf.StorageError):
        fleet.backup(tmp_path / "file/backup")

    saved = fleet.backup(tmp_path / "backup")
    with pytest.raises(hf.AccessDenied):
        hf.Fleet.restore(saved, tmp_path / "again", passphrase="wrong")
    hf.Fleet.restore(saved, tmp_path / "again", passphrase="pw").set_passphrase(None)
    assert hf.Fleet(tmp_path / "again").audit(offline=True) == fleet.audit(offline=True)


def test_a_fleet_can_be_made_in_a_clone_whose_source_shares_its_folder(tmp_path):
    (tmp_path / "owner/hushfleet_owner").mkdir(parents=True)
    (tmp_path / "owner/hushfleet_owner/fleet.py").write_text("the source")
    saved = hf.Fleet.create(tmp_path / "owner").backup(tmp_path / "backup")
    assert b"the source" not in saved.read_bytes()


def test_the_owners_clock_is_the_one_it_is_given(running):
    clock = SetClock()
    fleet = hf.Fleet(running.folder / "owner", clock=clock)
    clock.seconds = 3600
    fleet.grant("later", "x")
    last = fleet.audit(offline=True)[-1]
    assert last.time.timestamp() == pytest.approx(clock.now(), abs=600)


def test_each_of_the_owners_commands_prints_json(running, tmp_path):
    def run(*arguments, cwd=running.folder):
        return json.loads(hushfleet(*arguments, "--json", cwd=cwd).stdout)

    assert run("init", cwd=tmp_path) == {"owner": "owner", "bundle": "cloud.bundle"}
    assert run("passphrase", "--remove", cwd=tmp_path) == {"locked": False}
    assert run("backup", "saved", cwd=tmp_path) == {"file": "saved"}
    assert run("restore", "saved", "--owner", "o", cwd=tmp_path) == {"owner": "o", "actions": 1}
    assert run("enroll", "j", "--read", "x") == {"bundles": {"j": "j.bundle"}}
    assert run("grant", "k", "x") == {"bundles": {"k": "k.bundle"}}
    assert run("revoke", "k")["revoked"] == ["k"]
    assert "j" in run("renew")["renewed"]
    assert run("erase", "j", "--yes") == {"device": "j", "records": 0}


def test_a_client_gets_the_answers_that_the_agent_and_read_give(running, owner):
    """The recording needs several requests, so each must carry the latents before it."""
    site = write_site(running.folder / "site", seed=1, rows=5000)
    running.owner.ledger.catch_up()
    running.enroll("agent", source={"files": [str(site / "walk.csv")]})
    running.replay("agent")
    stored = running.grant("physio", "role:physio", "site:test").answers("agent")
    assert len(stored) > 2 * running.release.windows_per_request

    frame = pl.read_csv(site / "walk.csv").select("z", "activity", pl.col("x").alias("X"), "y")
    with hf.Client(owner.enroll("direct", read="role:physio")) as direct:
        found = direct.infer(frame)
        from_array = direct.infer(frame.select("X", "y", "z").to_numpy()[:100])
    assert found.columns == stored.drop("device", "time").columns
    assert found["window"].equals(stored["window"])
    scores = [
        each.select("^score.*$", "anomaly").to_numpy() for each in (found, stored, from_array)
    ]
    np.testing.assert_allclose(scores[0], scores[1], atol=2 * cloud_plan.MAX_SCORE_ERROR)
    np.testing.assert_allclose(scores[2], scores[0][:11], atol=2 * cloud_plan.MAX_SCORE_ERROR)
    assert {d.device: d.records for d in owner.status().devices}["direct"] == 0


def test_a_client_keeps_its_key_and_connection_and_follows_the_rollout(running, owner):
    spy, clock = Spy(), SetClock()
    direct = hf.Client(owner.enroll("keeper", read="x"), transport=spy, clock=clock)
    assert direct.infer(rows(16))["release"].to_list() == [1]
    assert spy.taken() == [
        "connect",
        "GetTerms",
        "GetRollout",
        "Fetch",
        "PutEvaluationKeys",
        "Infer",
    ]
    direct.infer(rows(200))
    assert spy.taken() == ["Infer"]

    for readings, cause in [
        (rows(15), "a window of 16 rows"),
        (rows(40)[:, :2], "needs 3 values: x, y, z"),
        ([["a", "b", "c"]] * 20, "real numbers"),
        (pl.DataFrame({"x": [1.0], "y": [2.0]}), "no column 'z'"),
    ]:
        with pytest.raises(hf.InputError, match=cause):
            direct.infer(readings)
    assert spy.taken() == []

    owner.enroll("other", read="x")
    owner.release(to="other")  # a newer release, which is not for this device
    clock.seconds += client.REFRESH_S
    assert direct.infer(rows(16))["release"].to_list() == [1]
    owner.use_release(2)
    clock.seconds += client.REFRESH_S
    assert direct.infer(rows(16))["release"].to_list() == [2]
    assert "PutEvaluationKeys" not in spy.taken()
    owner.use_release(1)

    running.stop("cloud")
    with pytest.raises(hf.Unreachable):
        direct.infer(rows(16))
    Store(running.data).database.run(tables.keys.delete().filter_by(device="keeper"))
    running.start_cloud()
    assert len(direct.infer(rows(16))) == 1
    assert spy.taken()[-4:] == ["connect", "Infer", "PutEvaluationKeys", "Infer"]


def test_they_work_inside_a_running_event_loop(owner):
    async def notebook():
        direct = hf.Client(owner.enroll("looped", read="x"))
        reader = hf.Reader(owner.grant("looper", "role:owner"))
        return len(direct.infer(rows(24))), owner.status().release, reader.fleet().columns[0]

    assert asyncio.run(notebook()) == (2, 1, "device")


def test_a_client_takes_the_jobs_missing_values_as_missing(tmp_path):
    schema = replace(support.SCHEMA, read=ReadOptions(missing=("y=-200",)))
    model = replace(support.untrained_model(), job_config=replace(support.JOB_CONFIG, data=schema))
    declared, blank = rows(16), rows(16)
    declared[:, 1], blank[:, 1] = -200, np.nan
    with support.Fleet(tmp_path):
        fleet = hf.Fleet(tmp_path / "owner")
        fleet.release(model)
        direct = hf.Client(fleet.enroll("pi", read="x"))
        found = [
            direct.infer(each)["quality", "channels"].row(0) for each in (declared, blank, rows(16))
        ]
    assert found == [("missing", ["y"]), ("missing", ["y"]), ("ok", [])]
    assert (declared[:, 1] == -200).all()


def test_several_trials_go_on_at_once(running, owner):
    for name in ("t1", "t2", "t3"):
        owner.enroll(name, read="x")
    told = []
    first = owner.release(to=["t1", "t2"]).version
    second = owner.release(to=["t2", "t3"], progress=told.append).version
    assert owner.status().trials == {first: ("t1",), second: ("t2", "t3")}
    assert hf.Client(owner.folder.parent / "t1.bundle").infer(rows(16))["release"][0] == first
    assert not any("ends the trial" in update.text for update in told)

    owner.use_release(1, to=["t2", "t3"])
    assert owner.status().trials == {first: ("t1",)}
    hf.Fleet(owner.folder, progress=told.append).use_release(1)
    assert told[-1].text == f"This ends the trial of release {first}."
    assert owner.status().trials == {}
