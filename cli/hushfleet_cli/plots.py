"""Plots that more than one page shows."""

from collections.abc import Sequence

import numpy as np

from hushfleet import reports
from hushfleet.federation.job import RoundReport


def rounds(history: Sequence[RoundReport]) -> str:
    figure, [axes] = reports.figure(1, height=2.8)
    numbers = [report.number for report in history]
    axes.plot(numbers, [report.edge_accuracy or np.nan for report in history], label="device")
    axes.plot(numbers, [report.cloud_accuracy or np.nan for report in history], label="cloud")
    axes.set(xlabel="round", ylabel="validation accuracy")
    axes.legend()
    return reports.svg(figure)
