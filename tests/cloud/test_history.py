"""What the cloud does with stored ciphertext, on each kind of database."""

import csv
import itertools
import shutil
import time
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import sqlalchemy as sa
import torch
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.ml import cloud_plan, export
from hushfleet.ml.job_file import DataTable, ModelTable, job_config_for
from hushfleet.support import files
from hushfleet.support.errors import Overloaded
from hushfleet_cloud.store import Store, backup, tables
from hushfleet_owner import changes, releases, rescoring
from simulated import Device
from support import Fleet, hushfleet, json_lines, untrained_model

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC).timestamp()
HOURS = (0, 1, 2, 24)


@pytest.fixture(params=["sqlite", "postgres"])
def fleet(request, tmp_path):
    """One device, with three records on one day and a fourth on the next."""
    data = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Fleet(tmp_path, data) as fleet:
        now = [NOON]
        fleet.release, fleet.latents = fleet.release_untrained(), []
        fleet.device = Device(fleet.enroll("pi"), fleet.release, lambda: now[0])
        for hour in HOURS:
            now[0] = NOON + 3600 * hour
            fleet.device.send()
            fleet.latents.append(fleet.device.latents)
        fleet.physio, fleet.store = (
            fleet.grant("physio", "role:physio", "site:test"),
            Store(fleet.data),
        )
        fleet.settle()
        yield fleet


def scores(frame):
    return frame.select("^score.*$").to_numpy()


def assert_scored_by(release, frame, latents):
    stage = export.network_from(release.job_config, release.weights).cloud.double()
    expected = stage(torch.tensor(np.array(latents)))[..., :3].transpose(1, 2).flatten(0, 1)
    np.testing.assert_allclose(scores(frame), expected.detach(), atol=cloud_plan.MAX_SCORE_ERROR)


def retrain(fleet, part, gain=-0.9):
    weights = safetensors.torch.load(untrained_model().weights)
    changed = {
        name: value * gain if name.startswith(part) else value for name, value in weights.items()
    }
    model = replace(untrained_model(), weights=safetensors.torch.save(changed))
    files.write(fleet.owner.model_path, model.to_bytes(), replace=True)


def test_reading_by_time_by_day_and_as_it_comes(fleet):
    everything = fleet.physio.answers()
    assert_scored_by(fleet.release, everything, fleet.latents)
    assert everything["anomaly"].to_list() == [0.5, 0.545, 0.595] * 4

    start, end = everything["time"][4], everything["time"][8]
    assert fleet.physio.answers("pi", start, end)["window"].to_list() == [4, 5, 6, 7]
    assert not fleet.physio.unread

    daily = fleet.physio.daily()
    assert [(str(day), n) for day, n in daily["day", "windows"].rows()] == [
        ("2027-03-01", 9),
        ("2027-03-02", 3),
    ]
    means = [scores(everything[:9]).mean(0), scores(everything[9:]).mean(0)]
    np.testing.assert_allclose(scores(daily), means, atol=cloud_plan.MAX_SCORE_ERROR)

    following = fleet.physio.follow()
    assert next(following).equals(everything)
    fleet.device.send()
    news = pl.concat(itertools.islice(filter(len, following), 1))
    assert news["window"].to_list() == [12, 13, 14]


def test_rescoring_with_the_device_away(fleet):
    retrain(fleet, "cloud.")
    second = releases.release(fleet.owner)
    assert rescoring.queue(fleet.owner, [fleet.owner.ledger.rollout.release]) == (2, 4, [])
    fleet.settle()
    assert_scored_by(second, fleet.physio.answers(), fleet.latents)
    assert_scored_by(fleet.release, fleet.physio.answers(release=1), fleet.latents)
    assert rescoring.queue(fleet.owner, [fleet.owner.ledger.rollout.release]) == (2, 0, [])

    # Neither releasing it again nor losing the release files cuts off the history.
    shutil.rmtree(fleet.owner.path / "releases")
    assert releases.release(fleet.owner).plan == second.plan

    retrain(fleet, "encoder.")
    fleet.release_model()
    with pytest.raises(hf.InputError, match="release 1: its device stage differs"):
        rescoring.queue(fleet.owner, [fleet.owner.ledger.rollout.release])


@pytest.mark.parametrize("fleet", ["sqlite"], indirect=True)
def test_far_larger_weights_keep_the_history_and_only_absurd_ones_need_the_owners_word(fleet):
    retrain(fleet, "cloud.2.", gain=6)
    assert releases.release(fleet.owner).plan.max_error <= cloud_plan.LOOSEST_SCORE_ERROR
    assert rescoring.queue(fleet.owner, [fleet.owner.ledger.rollout.release]) == (2, 4, [])

    retrain(fleet, "cloud.2.", gain=384)
    with pytest.raises(hf.CompileError, match=r"Nothing was released\. Allow an error of"):
        releases.release(fleet.owner)
    assert releases.release(fleet.owner, allow_error=10).plan.max_error > 0.1


def test_backup_retention_and_erasure(fleet):
    before, saved = fleet.physio.answers(), fleet.folder / "backup"
    backup.back_up(fleet.store, saved)
    assert fleet.device.keys[0].period.secret_key[-64:] not in saved.read_bytes()
    with pytest.raises(hf.InputError, match="already holds data"):
        backup.restore(saved, fleet.store)

    fleet.device.release = fleet.release_untrained()
    fleet.grant("leaver", "x"), changes.revoke(fleet.owner, "leaver"), fleet.device.catch_up()

    old = tables.records.update().where(tables.records.c.sequence < 3)
    fleet.store.database.run(
        old.values(stored=time.time() - 3 * 86_400), tables.keys.update().values(stored=0)
    )
    fleet.stop("cloud")
    fleet.start_cloud("--keep-days", 2)
    fleet.wait(lambda: fleet.devices()[0].records == 1, "retention", 60)
    assert fleet.physio.answers().equals(before[9:])

    fleet.stop("cloud")
    fleet.store.database.run(*(table.delete() for table in reversed(tables.metadata.sorted_tables)))
    untouched = saved.read_bytes(), saved.stat().st_mtime_ns
    hushfleet("cloud", "restore", saved, "--data", fleet.data)
    assert (saved.read_bytes(), saved.stat().st_mtime_ns) == untouched
    fleet.start_cloud()
    with pytest.raises(Overloaded, match="lacks release 2"):
        fleet.device.send(later := fleet.device.seal())
    fleet.device.release = fleet.release  # but under a generation that the cloud has never seen
    fleet.device.send(), fleet.settle()
    assert fleet.devices()[0].failed == 1
    changes.renew(fleet.owner)
    fleet.device.send(later), fleet.settle()
    after = fleet.physio.answers().sort("release", "window")
    assert after[:12].equals(before)
    assert after["release"].to_list() == [1] * 15 + [2] * 3

    assert changes.erase(fleet.owner, "pi") == 6
    for table in (tables.records, tables.results, tables.keys, tables.devices):
        assert fleet.store.database.value(sa.select(sa.func.count()).select_from(table)) == 0


@pytest.mark.parametrize("fleet", ["sqlite"], indirect=True)
def test_the_commands(fleet):
    def run(*arguments, **options):
        return hushfleet(*arguments, cwd=fleet.folder, **options).stdout

    read = "read", "physio.bundle"
    assert len(json_lines(run(*read, "--json", "--from", "2027-03-01T14:00+01:00"))) == 9
    assert [
        row["windows"]
        for row in csv.DictReader(run(*read, "--summary", "day", "--csv").splitlines())
    ] == ["9", "3"]
    run(*read, "-o", "all.parquet")
    assert pl.read_parquet(fleet.folder / "all.parquet").equals(fleet.physio.answers())
    run(*read, "-o", "all.parquet", check=False)
    assert "physio" in run("audit")
    run("status", "--check")
    run("status", "--check", "--silent-after", 0, check=False)


def test_a_regression_is_read_in_its_labels_units(tmp_path):
    job_config = job_config_for(
        DataTable(("x",), "y", regression=True, window=1).signed(),
        ModelTable(latent=2, cloud_blocks=1).signed(),
    )
    model = untrained_model(job_config)
    model = replace(model, scaling=replace(model.scaling, label_mean=100, label_deviation=10))
    with Fleet(tmp_path) as fleet:
        files.write(fleet.owner.model_path, model.to_bytes())
        device = Device(fleet.enroll("pi"), release := releases.release(fleet.owner))
        device.send(), fleet.settle()
        physio = fleet.grant("physio", "role:physio", "site:test")
        answers, daily = physio.answers(), physio.daily()
    assert_scored_by(release, answers, [device.latents])
    np.testing.assert_allclose(answers["answer"], 100 + 10 * answers["score"])
    assert daily["score"].item() == pytest.approx(answers["answer"].mean())
