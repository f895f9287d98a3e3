"""One bad row, or one device in other units, does not ruin the fleet's scaling or its model."""

import numpy as np
import pytest
from msgspec.structs import replace

from hushfleet.data.recordings import Recording, read_recordings
from hushfleet.data.schema import Scaling, Schema, moments
from hushfleet.ml import export, magnitudes, training
from hushfleet.ml.column_profile import ColumnProfile
from hushfleet.ml.config import JobConfig
from hushfleet.ml.job_file import DataTable, ModelTable, PrivacyTable, TrainingTable, job_config_for
from simulation import Simulation
from support import JOB_CONFIG, SCHEMA, hushfleet, json_lines, write_site

QUICK = replace(JOB_CONFIG, training=TrainingTable(rounds=5, steps=12).signed())
COLUMN = Schema(("a",), "y", (0, 1), window=1)
REGRESSION = job_config_for(
    DataTable(("a", "b"), "y", window=1, regression=True).signed(),
    ModelTable(filters=16, blocks=1).signed(),
    TrainingTable(rounds=10, steps=10).signed(),
)


def rewrite(path, change):
    """Replace the x, y and z of a recording."""
    header, *lines = path.read_text().split()
    rows = change(np.array([line.split(",")[:3] for line in lines], float))
    lines = [f"{x},{y},{z},{path.stem}" for x, y, z in rows]
    path.write_text("\n".join([header, *lines]))


def one_glitch(site):
    def change(rows):
        rows[100] = 65535
        return rows

    rewrite(site / "walk.csv", change)


def in_units(factors):
    def spoil(site):
        for path in site.iterdir():
            rewrite(path, lambda rows: rows * factors)

    return spoil


def sites(folder, spoil):
    found = [write_site(folder / "data" / f"s{n}", n, 1000) for n in range(3)]
    spoil(found[1])
    return found


def accuracy_at_a_new_site(model, folder):
    recordings = read_recordings(write_site(folder / "new", 9), SCHEMA)
    network = export.network_from(model.job_config, model.weights)
    answers = training.answer(network, [r.scaled(model.scaling) for r in recordings])
    return (answers.edge_scores.argmax(1) == answers.labels).mean()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return Simulation(folder, sites(folder, lambda site: None)).train(QUICK)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (one_glitch, None),
        (in_units(1000), "'x', 'y', 'z'"),
        (in_units([0.001, 1, 0.001]), "'x', 'z'"),
    ],
    ids=["one glitch", "larger units", "smaller units"],
)
def test_one_bad_row_or_device_does_not_ruin_the_model(tmp_path, caplog, clean, spoil, named):
    model = Simulation(tmp_path, sites(tmp_path, spoil)).train(QUICK)
    assert accuracy_at_a_new_site(model, tmp_path) > 0.95
    assert model.validation.edge.score > 0.95
    assert model.normal.tail.start == pytest.approx(clean.normal.tail.start, rel=0.15)
    assert model.scaling.deviation == pytest.approx(clean.scaling.deviation, rel=0.01)
    assert model.far_devices == bool(named)
    told = [message for message in caplog.messages if "far from the fleet's" in message]
    assert [f"pi3: its {named} " in message for message in told] == [True] * bool(named)


def test_local_training_withstands_both_and_tells_the_owner(tmp_path):
    one_glitch(sites(tmp_path, in_units(1000))[0])
    (tmp_path / "job.toml").write_text(
        '[data]\nchannels = ["x", "y", "z"]\nlabel = "activity"\n'
        'classes = ["rest", "walk", "run"]\nwindow = 16\n'
        "[model]\nfilters = 16\nblocks = 1\n[training]\nrounds = 2"
    )
    done = hushfleet("train", "job.toml", "--local", "--data", "data", "--json", cwd=tmp_path)
    [result] = json_lines(done.stdout)
    assert result["validation"]["edge"]["figures"]["accuracy"] > 0.95
    assert result["far_devices"] == 1
    assert "s1: its 'x', 'y', 'z' " in done.stderr
    assert "1 device has data far from the fleet's" in done.stderr


@pytest.mark.parametrize("fault", ["wild labels", "other units"])
def test_a_regressions_label_is_as_robust(tmp_path, fault):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{n}.csv" for n in range(3)]
    for path in paths:
        a, b = rng.normal(size=(2, 400))
        y = 50 + 10 * (a - b)
        if path.stem == "1" and fault == "wild labels":
            y[::20] = 65535  # in training and in validation
        elif path.stem == "1":
            y *= 1000
        np.savetxt(path, np.c_[a, b, y], delimiter=",", header="a,b,y", comments="")
    model = Simulation(tmp_path, paths).train(REGRESSION)
    assert model.scaling.label_mean == pytest.approx(50, abs=2)
    assert model.scaling.label_deviation == pytest.approx(14.1, rel=0.1)
    assert model.validation.score > 0.9
    assert model.far_devices == (fault == "other units")


def test_under_differential_privacy_only_the_devices_log_is_told(tmp_path, caplog):
    data = replace(SCHEMA, ranges=dict.fromkeys("xyz", (-2, 2)))
    job_config = JobConfig(
        data,
        ModelTable(filters=4, blocks=1).signed(),
        TrainingTable(rounds=2).signed(),
        PrivacyTable(3, steps=1).signed(),
    )
    saved = []
    model = Simulation(tmp_path, sites(tmp_path, in_units(1000))).train(job_config, saved.append)
    assert model.far_devices is None
    assert len(saved[-1].contributors) == 2  # the rounds, with no vote and no statistics
    assert caplog.text.count("far from the fleet's") == 1


def profile(column, schema=COLUMN, classes=2):
    column = np.asarray(column, float)
    return ColumnProfile.of([Recording(column[:, None], np.arange(len(column)) % classes)], schema)


def fleet_scaling(profiles):
    """The two sums that a fleet takes, without their masks."""
    typical = magnitudes.typical(sum(each.votes() for each in profiles))
    parts = [each.statistics(typical) for each in profiles]
    scaling = Scaling.from_moments(sum(part["moments"] for part in parts))
    return scaling, sum(part["far"][0] for part in parts)


CLEAN = {
    "normal": lambda rng, n: rng.normal(size=3000),
    "a rare flag": lambda rng, n: rng.random(3000) < 0.01,
    "a flag set once": lambda rng, n: np.arange(3000) == n - 2,
    "a valve": lambda rng, n: 100 * (rng.random(3000) < 0.02) + rng.normal(0, 0.5, 3000),
    "rain": lambda rng, n: rng.exponential(size=3000) * (rng.random(3000) < 0.03),
    "heavy tails": lambda rng, n: rng.standard_t(3, 3000),
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, 3000),
    "constant": lambda rng, n: np.full(100, 5.0),
    "zero": lambda rng, n: np.zeros(100),
    "missing at one site": lambda rng, n: rng.normal(9, 1, 100) * (1 if n else np.nan),
    "missing everywhere": lambda rng, n: np.full(100, np.nan),
    "different means": lambda rng, n: rng.normal([-5, 20, 35][n], 0.1, 3000),
    "different spreads": lambda rng, n: rng.normal(0, [0.2, 1, 6][n], 3000),
    "tiny tables": lambda rng, n: rng.normal(50, 10, 1 + 2 * n),
}


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_data_keeps_its_plain_mean_and_deviation(kind):
    rng = np.random.default_rng(0)
    columns = [np.asarray(CLEAN[kind](rng, n), float) for n in range(3)]
    scaling, far = fleet_scaling([*map(profile, columns)])
    plain = Scaling.from_moments(moments(column[:, None] for column in columns))
    assert scaling.mean + scaling.deviation == pytest.approx(plain.mean + plain.deviation)
    assert far == 0


@pytest.mark.parametrize(
    ("rows", "glitches"),
    [
        (3000, [65535, -32768, 1e300, 0]),
        (3000, [65535] * 200),
        (3000, [np.inf]),
        (8, [65535]),
        (20, [65535, 65535]),
    ],
)
def test_glitches_on_every_device_are_left_out(rows, glitches):
    columns = np.random.default_rng(0).normal(1013, 5, (3, rows))
    scaling, far = fleet_scaling([profile([*column, *glitches]) for column in columns])
    assert scaling.mean + scaling.deviation == pytest.approx((columns.mean(), columns.std()))
    assert far == 0


@pytest.mark.parametrize("ones", [0, 1, 30])
def test_a_glitch_in_a_rare_flag_is_left_out_and_the_flag_is_not(ones):
    columns = [np.arange(3000) < 30, np.arange(3000) < 30, [*(np.arange(3000) < ones), 65535]]
    scaling, _ = fleet_scaling([*map(profile, columns)])
    assert scaling.deviation[0] == pytest.approx(0.09, abs=0.011)


@pytest.mark.parametrize(
    "factors", [(1, 1, 1e3), (1, 1, 1e-3), (1, 1, 1, 1e3, 1e9), (1, 1, 1, 1e-6, 1e6), (1, 1, 1e30)]
)
def test_any_minority_in_other_units_is_left_out_and_counted(factors):
    rng = np.random.default_rng(0)
    scaling, far = fleet_scaling([profile(f * rng.normal(1013, 5, 3000)) for f in factors])
    assert scaling.mean + scaling.deviation == pytest.approx((1013, 5), rel=0.03)
    assert far == sum(factor != 1 for factor in factors)


def test_one_lively_class_or_a_declared_range_is_not_another_unit():
    quiet = np.random.default_rng(0).normal(size=3000)
    others = [profile(quiet), profile(quiet)]
    assert fleet_scaling([*others, profile(80 * quiet)])[1] == 1
    assert fleet_scaling([*others, profile(80 * quiet, classes=1)])[1] == 0
    declared = replace(COLUMN, ranges={"a": (-200, 200)})
    assert fleet_scaling([*others, profile(80 * quiet, declared)])[1] == 0


def test_no_claimed_magnitude_singles_out_one_of_two_like_devices():
    """With a sharp cut-off, the cloud could put it between them and read one's own moments."""
    for size in np.geomspace(1, 4, 30):
        pair = profile([size, -size]), profile([1.1 * size, -1.1 * size])
        for claimed in range(-8, 9):
            one, other = (each.statistics((claimed,))["moments"][0, 0] for each in pair)
            assert 0.4 < one / other < 2.5
