"""Rate against distortion, for each codec."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hushfleet.codecs import learning
from hushfleet.codecs.blocks import Codec, CodecName, Settings
from hushfleet.codecs.file_compressor import container
from hushfleet.codecs.side_prediction import SidePredictor
from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError

FACTORS = (0.25, 1, 4, 16, 64)
SAMPLE_VALUES = 2**18


@dataclass(frozen=True)
class CurvePoint:
    codec: CodecName
    factor: float  # times the bounds that were asked for
    bits: float  # for a value
    error: float  # root mean square, in standard deviations


def halves(blocks: Sequence[Floats]) -> tuple[Sequence[Floats], Sequence[Floats]]:
    """Split the blocks into a half to learn from and a half to measure on."""
    if len(blocks) < 2:
        raise InputError("a plot needs at least two blocks", "Choose a smaller --block.")
    return blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]


def measure(
    blocks: Sequence[Floats],
    columns: Sequence[str],
    bounds: Sequence[float],
    side_predictors: Sequence[SidePredictor],
) -> list[CurvePoint]:
    """Return each codec's rate and distortion, at several multiples of the bounds.

    The side predictors must have learned from the first half of the blocks only.
    """
    if not any(bounds):
        raise InputError("a plot needs a --max-error above 0")
    training, trial = halves(blocks)
    truth = np.ma.masked_invalid(np.concatenate(trial))
    deviation = truth.std(0) if columns else truth.std()
    points = []
    for factor in FACTORS:
        limits = tuple(bound * factor for bound in bounds)
        fitted = learning.choose_codecs(training, columns, limits, side_predictors, keep_all=True)
        for name in fitted.bits:
            codec = Codec(Settings(limits, fitted.model, max(map(len, blocks))), only=name)
            encoded = [codec.encode(block) for block in trial]
            back = np.concatenate([codec.decode(block).values for block in encoded])
            error = np.sqrt(np.ma.filled((((truth - back) / deviation) ** 2).mean(), 0))
            points.append(
                CurvePoint(
                    codec=name,
                    factor=factor,
                    bits=8 * sum(map(len, encoded)) / truth.size,
                    error=float(error),
                )
            )
    return points


@pages.style()
def plot(points: Sequence[CurvePoint], path: Path, *, replace: bool = False) -> None:
    figure, [axes] = pages.figure(1, height=5)
    for name in dict.fromkeys(point.codec for point in points):
        curve = [(p.error, p.bits) for p in points if p.codec == name]
        axes.plot(*zip(*curve, strict=True), marker="o", label=name)
    for point in points:
        if point.codec == "plain":
            place = (point.error, point.bits)
            axes.annotate(f"bound x {point.factor:g}", place, (6, 6), textcoords="offset points")
    axes.set(
        xscale="log" if min(point.error for point in points) > 0 else "linear",
        xlabel="Root mean square error, in standard deviations",
        ylabel="Bits for a value",
        ylim=(0, None),
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.legend()
    with container.output_file(path, replace=replace) as draft:
        figure.savefig(draft)
