import numpy as np
import pytest

from hushfleet.codecs.anomaly import Detector, Monitor
from hushfleet.support.errors import InputError


def pump(rows=1600):
    """A steady flow, a vibration, a temperature that wanders off, and a constant."""
    rng, t = np.random.default_rng(0), np.arange(rows)
    clean = np.stack([32 + 0 * t, np.sin(t * 0.8), 20 + t / 200 + np.sin(t / 90), 5 + 0 * t], 1)
    return clean + rng.normal(size=clean.shape) * [0.5, 0.05, 0.01, 0]


@pytest.mark.parametrize(
    ("channel", "fault"),
    [(0, lambda x: x - 2), (1, lambda x: np.sin(np.arange(200) * 2.3)), (3, lambda x: x + 1)],
    ids=["flow drops", "vibration changes pitch", "constant moves"],
)
def test_a_fault_raises_an_alert_and_drift_does_not(channel, fault):
    rows = pump()
    rows[1000:1200, channel] = fault(rows[1000:1200, channel])
    rows[700, 0] = np.nan
    detector = Detector.from_bytes(Detector.fit(rows[:400]).to_bytes())
    _, alerts = Monitor(detector).feed(rows)
    assert alerts[1016:1200].all()
    assert not alerts[:1000].any()
    assert not alerts[1230:].any()


def test_scores_do_not_depend_on_how_the_stream_is_cut():
    rows = pump()
    detector = Detector.fit(rows[:400])
    monitor = Monitor(detector)
    parts = [monitor.feed(part)[0] for part in np.split(rows, [0, 3, 10, 11, 500])]
    np.testing.assert_allclose(np.concatenate(parts), Monitor(detector).feed(rows)[0], atol=1e-9)
    with pytest.raises(InputError, match="needs 128 normal rows"):
        Detector.fit(rows[:50])
