"""The samples in stored/0.1.0 open whole. Those in stored/0.1.0-fleet have tests beside them."""

import shutil

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.bundles import DeviceBundle, ReaderBundle
from hushfleet.data.tables import read_table
from hushfleet.job import TrainedModel
from hushfleet.ml import export
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_edge.storage import ABFile
from hushfleet_owner import backup, releases
from hushfleet_owner.folder import Owner
from support import ROOT, hushfleet


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/0.1.0", tmp_path / "sample")


def test_the_owners_folder_and_its_backup(folder):
    for owner in (
        Owner.open(folder / "owner"),
        backup.restore(folder / "owner.backup", folder / "new"),
    ):
        assert [member.name for member in owner.ledger.active()] == ["cloud", "pi", "physio"]
        assert len(owner.ledger.generations) == 2
        release, model = releases.in_use(owner), TrainedModel.load(owner.model_path)
        assert release.weights == model.weights
        assert (
            export.network_from(release.job_config, release.weights).job_config == model.job_config
        )


def test_the_database_the_bundles_and_the_queue(folder):
    address, data = free_address(), folder / "data"
    hushfleet("cloud", "restore", folder / "cloud.backup", "--data", data)
    # The port that the sample used may be taken now.
    device = DeviceBundle.load(folder / "pi.bundle").updated(
        ABFile(folder / "pi.state/charter").read()
    )
    moved = replace(device, credentials=replace(device.credentials, cloud=address))
    (folder / "pi.bundle").write_bytes(moved.to_bytes())
    (folder / "pi.toml").write_text('bundle = "pi.bundle"')
    stored = pl.read_csv(folder / "answers.csv", try_parse_dates=True)

    with Machines(folder) as machines:
        serve = "cloud", "serve", "--bundle", folder / "cloud.bundle", "--workers", 1
        machines.start("cloud", *serve, "--data", data, "--listen", address)
        hushfleet("edge", "run", folder / "pi.toml", "--once")
        reader = hf.Reader(folder / "physio.bundle", cloud=str(address))
        machines.wait(lambda: not reader.fleet()["waiting"].sum(), "the queued record", 120)
        answers = reader.answers()
    assert not reader.unread
    assert answers["window"].to_list() == list(range(len(stored) * 3 // 2))
    columns = "time", "answer", "^score.*$"
    assert answers[: len(stored)].select(columns).rows() == stored.select(columns).rows()


def test_a_compressed_file_and_its_model(folder):
    hushfleet("decompress", "walk.hfz", "--model", "walk.model", "-o", "back.csv", cwd=folder)
    back, walk = (read_table(folder / name) for name in ("back.csv", "recordings/walk.csv"))
    np.testing.assert_allclose(back.numbers("xyz"), walk.numbers("xyz"), atol=0.01, rtol=0)
    assert back.labels("activity").equals(walk.labels("activity"))


def test_a_plan_a_key_a_request_and_an_envelope(folder):
    key = hf.SecretKey.from_bytes((folder / "key").read_bytes())
    runner = hf.Runner(hf.Plan.load(folder / "plan"), key.evaluation_keys())
    reply = runner.run((folder / "request").read_bytes())
    assert key.decrypt(reply).item() == pytest.approx(0.75, abs=1e-3)
    first_generation = ReaderBundle.load(folder / "physio.bundle").keys[0]
    assert hf.unseal((folder / "sealed").read_bytes(), first_generation) == b"data"
