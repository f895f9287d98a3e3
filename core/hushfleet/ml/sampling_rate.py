"""The fleet's sampling rate: a vote, so that one site's odd clock cannot move it."""

from typing import TYPE_CHECKING

import numpy as np

from hushfleet.support.arrays import Floats

if TYPE_CHECKING:
    from hushfleet.data.recordings import Recording

_EDGES = 2.0 ** np.arange(-20, 20.1, 0.25)  # in rows a second


def vote(recordings: "list[Recording]") -> Floats:
    """Return [vote and rate, bin] for the site's median row. A site without timestamps abstains."""
    ballot = np.zeros((2, len(_EDGES) - 1))
    if timed := [recording for recording in recordings if recording.rate]:
        rates = np.array([recording.rate for recording in timed])
        lengths = [len(recording) for recording in timed]
        rate = np.quantile(rates, 0.5, weights=lengths, method="inverted_cdf")
        rate = rate.clip(_EDGES[0], _EDGES[-1])
        ballot[:, _EDGES[1:-1].searchsorted(rate)] = 1, rate
    return ballot


def elected(ballots: Floats) -> float | None:
    """Return the mean rate in the median bin, from the sum of the votes. None if all abstained."""
    votes = ballots[0].round().clip(min=0)
    if not votes.any():
        return None
    median = np.argmax(2 * votes.cumsum() >= votes.sum())
    rate = np.clip(ballots[1, median] / votes[median], _EDGES[median], _EDGES[median + 1])
    return float(f"{rate:.4g}")
