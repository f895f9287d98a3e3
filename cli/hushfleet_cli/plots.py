"""Plots that more than one page shows."""

from collections.abc import Sequence

import numpy as np

from hushfleet.job import RoundReport
from hushfleet.support import pages


@pages.style()
def rounds(history: Sequence[RoundReport]) -> str:
    figure, [axes] = pages.figure(1, height=2.8)
    numbers = [report.number for report in history]
    scores = [(report.edge_accuracy, report.cloud_accuracy) for report in history]
    axes.plot(numbers, np.array(scores, float).reshape(-1, 2), label=["device", "cloud"])
    axes.set(xlabel="round", ylabel="validation accuracy, or R²")
    axes.legend()
    return pages.svg(figure)
