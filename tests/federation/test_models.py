"""The default model's solved map, first weights, warm starts and forecasts."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.linear_model import Ridge

import hushfleet as hf
from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling
from hushfleet.federation import messages
from hushfleet.job import TrainedModel
from hushfleet.ml import dp_sgd, export, job_file, least_squares, vectors
from hushfleet.ml.augmentation import Setting
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.ml.preparation import with_targets
from hushfleet.ml.sampler import Sampler
from hushfleet.release import Release
from hushfleet.rollout import Rollout
from hushfleet.support import files
from hushfleet_owner.derivation import Derivation
from hushfleet_owner.training import Withheld
from simulation import Simulation
from support import CLASSES, JOB_CONFIG, untrained_plan, write_site

DATA = {"channels": ["x", "y", "z"], "label": "activity", "classes": CLASSES, "window": 16}
FORECAST = {"channels": ["t"], "window": 16, "forecast": {"channel": "t", "rows": 5}}


def job(data=DATA, model=None, **settings):
    model = {"filters": 8, "blocks": 1} | (model or {})
    return job_file.read({"data": data, "model": model, "training": {"steps": 4} | settings})


def train(fleet, *arguments, **settings):
    config, source = job(*arguments, **settings)
    return fleet.train(config, source=source)


@pytest.fixture
def fleet(tmp_path):
    return Simulation(tmp_path, [write_site(tmp_path / f"s{n}", n, 400) for n in range(4)])


def test_summed_products_give_the_pooled_ridge_regression():
    rng = np.random.default_rng(0)
    features = rng.normal(1, [1, 0.3, 1, 0.5], (600, 4))
    targets = features @ [[1], [-2], [0], [0.5]] / 2 + rng.normal(0, 0.1, (600, 1))
    sites = np.split(np.c_[features, targets], [100, 450])
    each = [least_squares.products(rows, np.full(len(rows), 1 / 600)) for rows in sites]
    summed = least_squares.unpacked(sum(least_squares.packed(one, devices=256) for one in each))
    solution = least_squares.Solution.of(summed, shape=(3, 4), penalty=0.1)
    outputs = features @ solution.weight.T + solution.bias

    scaled = features / (features.std(0) + 0.02)
    expected = Ridge(0.1 * 600).fit(scaled, targets[:, 0]).predict(scaled)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=1e-3)
    assert solution.errors(summed)[0] == pytest.approx(np.mean((expected - targets.T) ** 2), 1e-2)
    np.testing.assert_allclose(np.cov(outputs[:, 1:].T), 0.15 * np.eye(2), atol=0.01)


def test_the_spare_outputs_keep_what_lasts_and_not_what_varies_most():
    rng = np.random.default_rng(0)
    lasting = rng.normal(size=(600, 1))

    def features():  # three that share a fleeting value, and one that holds a lasting one
        return np.c_[rng.normal(size=(600, 1)).repeat(3, 1), lasting] + rng.normal(0, 0.1, (600, 4))

    now = features()
    sums = least_squares.products(now, np.ones(600), later=features())
    [kept] = least_squares.Solution.of(sums, shape=(1, 4), penalty=0.01).weight @ now.T
    assert abs(np.corrcoef(kept, lasting[:, 0])[0, 1]) > 0.95


def test_the_map_is_solved_again_when_more_devices_come(fleet):
    everyone, deliver, offers = fleet.get_node_ids(), fleet.deliver, []
    saved = []
    fleet.get_node_ids = lambda: everyone[:3] if len(saved) < 3 else everyone

    def note(message):
        reply = deliver(message)
        if isinstance(messages.request(message), messages.StartSum):
            offers.append(
                (messages.request(message).number, b"products" in messages.body(reply.content))
            )
        return reply

    fleet.deliver = note
    model = fleet.train(job(rounds=6)[0], saved.append)
    assert [report.devices for report in model.rounds] == [3, 4, 4, 4, 4, 4]
    assert sorted({number for number, has_products in offers if has_products}) == [1, 3]


def test_only_axes_of_one_vector_are_turned_together():
    names = "Acc_X", "flux", "max_z", "Acc_Y", "Acc_Z", "max_x", "max_y", "gx", "gy"
    assert vectors.find(names).tolist() == [[0, 3, 4], [5, 6, 2]]


@pytest.mark.parametrize("augment", [True, False])
def test_augmentation_can_be_turned_off(augment):
    config, _ = job(model={"augment": augment})
    rng = np.random.default_rng(0)
    recording = Recording(rng.standard_normal((16, 3), np.float32), np.zeros(16, np.int64))
    setting = Setting(config.data, Scaling((0, 0, 9), (1, 1, 1)), examples=1, rng=rng)
    sampler = Sampler([recording], config.data, rng, export.build(config).augmentation(setting))
    assert np.array_equal(sampler.batch(1)[0][0].T, recording.rows) != augment


def test_the_cloud_cannot_work_out_the_first_weights(
    fleet, first_weights_follow_from_the_seed_alone, monkeypatch
):
    monkeypatch.setattr(export, "drawing_from", first_weights_follow_from_the_seed_alone)
    public = export.initial_weights(JOB_CONFIG)
    assert public == export.initial_weights(JOB_CONFIG)  # which `--local` starts from
    starts = [Derivation(fleet.owner, fleet.new_job(JOB_CONFIG), print).start for _ in range(2)]
    first, second, known = map(safetensors.numpy.load, [*(s.weights for s in starts), public])
    for other in (second, known):
        assert np.mean(first["encoder.1.weight"] == other["encoder.1.weight"]) < 0.01
    # The cloud will see these, so they must not come from the secret generator.
    np.testing.assert_array_equal(first["cloud.0.inner.weight"], known["cloud.0.inner.weight"])
    assert starts[0].origin == starts[1].origin


def test_a_job_can_start_from_the_release_or_from_a_file(fleet):
    plain = {"features": False}
    old = train(fleet, DATA, plain, rounds=4, steps=15)
    files.write(
        fleet.owner.release_path(1), fleet.owner.sign(Release.of(1, old, b"", untrained_plan()))
    )
    fleet.owner.ledger.record("roll out", "release 1", rollout=Rollout(1, 1))
    write_site(fleet.folder / "s0" / "more", 9)

    idle = {"rounds": 1, "learning_rate": 1e-9}
    warm = train(fleet, DATA, {"weights": "release", "filters": 20}, **idle)
    assert warm.rounds[0].edge_accuracy > 0.9
    assert (warm.scaling, warm.job_config.model) == (old.scaling, old.job_config.model)

    coarse = DATA | {"classes": ["rest", "walk"], "aliases": {"run": "walk"}}
    new = train(fleet, coarse, {"weights": fleet.owner.model_path}, **idle).state_dict()
    assert new["head.bias"].shape == (2,)
    np.testing.assert_allclose(
        new["encoder.1.weight"], old.state_dict()["encoder.1.weight"], atol=1e-4
    )
    with pytest.raises(hf.InputError, match="channels or window differ"):
        train(fleet, DATA | {"window": 32}, {"weights": "release"})


def series(folder, values_of):
    paths = [folder / f"site{n}.csv" for n in range(3)]
    for seed, path in enumerate(paths):
        np.savetxt(path, values_of(np.random.default_rng(seed)), header="t", comments="")
    return Simulation(folder, paths)


def test_a_forecast_beats_the_last_value_in_the_channels_own_unit(tmp_path):
    def temperature(rows):
        return 500 + 20 * np.sin(rows / 40)

    fleet = series(tmp_path, lambda rng: temperature(np.arange(1500)) + rng.normal(0, 0.05, 1500))
    model = train(fleet, FORECAST, rounds=6, steps=25, learning_rate=0.01)
    figures = model.validation.cloud.figures
    assert figures["last_value_rmse"] == pytest.approx(20 * 5 / 40 / 2**0.5, rel=0.15)
    assert figures["rmse"] < figures["last_value_rmse"] / 2
    assert "times that of repeating the last value" in fleet.told[-1]

    readings = np.stack([temperature(np.arange(240, 256.0))[:, None]] * 2)
    readings[1, -1] = np.nan  # the reading before stands in for it
    stage = DeviceStage(export.device_stage(export.network_from(model.job_config, model.weights)))
    _, scores = stage(np.stack([model.scaling.apply(rows).T for rows in readings]))
    misses = model.scaling.label_values(scores[:, 0]) - temperature(260)
    assert (np.abs(misses) < temperature(260) - temperature(np.array([257.5, 254]))).all()


def test_a_forecast_that_loses_to_the_last_value_is_withheld(tmp_path):
    def rises_and_then_holds(rng):
        return np.minimum(np.arange(1000.0), 850) + rng.normal(0, 0.01, 1000)

    fleet = series(tmp_path, rises_and_then_holds)
    with pytest.raises(Withheld, match="does not beat repeating the last value"):
        train(fleet, FORECAST, rounds=3, steps=20, learning_rate=0.05)
    assert not fleet.owner.model_path.exists()
    assert TrainedModel.load(fleet.owner.path / "withheld-model").validation.score < 0


@pytest.mark.parametrize("window", [4, 5])
def test_a_private_forecast_uses_each_reading_in_one_example(window):
    schema = job(FORECAST | {"window": window})[0].data
    rows = np.arange(1.0, 41)[:, None]
    recording = with_targets(Recording(rows, np.full(40, np.nan)), Scaling((0,), (8,)), schema)
    windows, labels = dp_sgd.separate_windows([recording], schema)
    assert torch.equal(labels - windows[:, 0, -1], torch.full((4,), 5 / 8))
    assert (labels[:-1] < windows[1:, 0, 0]).all()


def test_an_unvalidated_model_says_why(fleet):
    assert "`validation` is 0" in train(fleet, rounds=1, validation=0).why_unvalidated
    assert "long enough" in train(fleet, rounds=1, validation=0.01).why_unvalidated
    assert train(fleet, rounds=1).why_unvalidated is None
