import numpy as np
import pytest
import torch

from hushfleet_lab import frames
from hushfleet_lab.cgan import diversity, gan, samples
from hushfleet_lab.ohem.patients import Patients
from hushfleet_lab.vae import baselines, leach

RNG = np.random.default_rng


def test_coverage_counts_modes():
    real = samples.mixture().test.values
    modes, share = samples.coverage(real)
    assert modes == 16
    assert share > 0.97
    assert samples.coverage(samples.MODES[:3].repeat(100, 0)) == (3, 1)
    assert samples.coverage(0.5 * real[np.linalg.norm(real, axis=1) < 1.5]) == (0, 0)


def test_feedback_pushes_only_a_collapsed_generator_apart():
    torch.manual_seed(0)
    real, varied = torch.randn(64, 24), 1.5 * torch.randn(2, 64, 24)
    collapsed = (torch.randn(24) + 0.01 * torch.randn(2, 64, 24)).requires_grad_()
    assert diversity.similarity(real.numpy(), real.numpy()) == 1
    assert gan.feedback(varied, real) == 0
    gan.feedback(collapsed, real).backward()
    assert (collapsed - 100 * collapsed.grad).std(1).mean() > 2 * collapsed.std(1).mean()


def test_samples_match_their_conditions():
    data = samples.mixture().training
    radii = np.linalg.norm(data.matching(np.array([1, 0, 0, 1]), RNG(0)), axis=1)
    assert radii.round().tolist() == [2, 1, 1, 2]


def test_a_table_with_duplicates_runs_both_ways(tmp_path):
    lines = [f"Pat {i},{i},{i * i if i else '?'},{'ill' if i % 2 else 'well'}" for i in range(24)]
    (tmp_path / "ward.csv").write_text("\n".join(["name,a,b,state", *lines, *lines[:6]]))
    distinct, leaky = Patients.read(tmp_path / "ward.csv").versions()
    assert (distinct.name, distinct.rows.shape) == ("ward", (24, 2))
    assert (leaky.name, leaky.rows.shape) == ("ward with duplicates", (30, 2))
    assert (distinct.labels == (distinct.rows[:, 0] % 2 == 0)).all()


def test_missing_readings_are_filled_from_training_alone():
    readings = np.arange(20.0).reshape(10, 2)
    readings[9, 0] = np.nan
    assert frames.split(readings).test.tolist() == [[16, 17], [7, 19]]


@pytest.mark.parametrize("bound", [0.01, 0.5])
def test_ltc_keeps_its_bound(bound):
    walk = RNG(0).normal(0, 0.1, (600, 3)).cumsum(0)
    assert bound / 2 < abs(baselines.ltc(walk, bound)[0] - walk).max() <= bound + 1e-9


def test_ltc_sends_a_line_as_two_knots():
    assert baselines.ltc(np.arange(200.0)[:, None], 0.1)[1] == 10


def test_compressed_sensing_recovers_a_few_cosines():
    waves = 20 + np.cos(np.pi * (np.arange(256)[:, None] + 0.5) * [3, 7] / 256) @ [[1, 2], [3, 0.5]]
    again, size = baselines.sense(waves, 8)
    assert size == 4 * waves.size / 8
    np.testing.assert_allclose(again, waves, atol=1e-6)


def test_a_round_of_leach_by_hand():
    """A member, a far head, a near head and the sink, along a line."""
    along = np.array([210.0, 200, 100, 0])
    link = leach.sending_j(abs(along[:, None] - along))
    spent = leach.round_j(link, np.ones(3, bool), np.array([False, True, True]), 1000)
    listen, m10, m100, m200 = 50e-9, 51e-9, 180e-9, 2130e-9
    assert spent == pytest.approx(
        [
            400 * listen + 1200 * m10,
            200 * m200 + 1200 * listen + 2200 * m100,
            200 * m100 + 2200 * listen + 3200 * m100,
        ]
    )


def test_compression_lengthens_life_by_less_than_its_ratio():
    raw, halved = leach.simulate(1, seed=0), leach.simulate(2, seed=0)
    assert (raw.alive[0], raw.alive[-1], raw.energy_j[-1]) == (54, 0, 0)
    assert (np.diff(raw.energy_j) < 0).all()
    assert 1.5 < halved.rounds_until(27) / raw.rounds_until(27) < 2
