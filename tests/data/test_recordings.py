import numpy as np
import pytest

from hushfleet.data.recordings import UNLABELLED, Recording, hold_out
from hushfleet.data.schema import Scaling, Schema, moments
from hushfleet.errors import InputError

SIGNAL = Schema(("x",), "y", ("a", "b"), window=8)
TABLE = Schema(("x",), "y", ("a", "b"), window=1)


def values(recordings):
    return {value for recording in recordings for value in recording.rows[:, 0]}


def test_labels_match_in_any_case_and_may_be_missing(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,A\n2,\n3,b\n")
    assert Recording.read(tmp_path / "a.csv", TABLE).labels.tolist() == [0, UNLABELLED, 1]
    (tmp_path / "a.csv").write_text("x,y\n1,c\n")
    with pytest.raises(InputError, match="label 'c'"):
        Recording.read(tmp_path / "a.csv", TABLE)


def test_validation_shares_no_reading_with_training_and_sees_every_class():
    recording = Recording(np.arange(200.0)[:, None], np.arange(200) // 100)
    training, validation = hold_out([recording], SIGNAL, 0.2)
    assert values(validation) == {*range(80, 100), *range(180, 200)}
    assert values(training) == set(range(200)) - values(validation)


def test_duplicate_rows_never_straddle_the_split():
    rows = np.tile(np.r_[np.nan, np.arange(50.0)], 4)[:, None]
    training, validation = hold_out([Recording(rows, np.zeros(len(rows), int))], TABLE, 0.3)
    assert values(validation)
    assert not values(training) & values(validation)
    assert np.isnan(training[0].rows).any() != np.isnan(validation[0].rows).any()


def test_scaling_from_summed_moments_equals_pooling():
    rows = np.random.default_rng(0).normal([5, -300, 7], [2, 40, 0], (100, 3))
    rows[3, 0] = np.nan
    scaling = Scaling.from_moments(moments([rows[:30]]) + moments([rows[30:]]))
    np.testing.assert_allclose(scaling.mean, np.nanmean(rows, 0))
    np.testing.assert_allclose(scaling.deviation, [*np.nanstd(rows, 0)[:2], 1])
    assert scaling.apply(rows)[3, 0] == 0
