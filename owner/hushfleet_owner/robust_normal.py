"""What counts as normal for the fleet, from its buckets' tallies, whatever one liar adds."""

from collections.abc import Sequence

import numpy as np

from hushfleet.data.schema import Schema
from hushfleet.federation.buckets import BUCKETS, Bucket, total
from hushfleet.ml.normal import FleetNormal, ScoreTail
from hushfleet.ml.quality import Tolerances

# The tail of normal anomaly scores stays within this factor of the median bucket's.
TAIL_RATIO = 2


def of(buckets: Sequence[Bucket], schema: Schema) -> FleetNormal | None:
    """Return what the buckets' total gives, held near what the median bucket gives."""
    pooled = FleetNormal.from_tallies(total(buckets), schema)
    each = [normal for b in buckets if (normal := FleetNormal.from_tallies(b.arrays, schema))]
    if not pooled or len(each) < BUCKETS:
        return pooled
    return FleetNormal(
        tolerances=_no_tighter(pooled.tolerances, [normal.tolerances for normal in each]),
        tail=_near(pooled.tail, [normal.tail for normal in each]),
    )


def _no_tighter(pooled: Tolerances, each: list[Tolerances]) -> Tolerances:
    """Tight tolerances would void every answer. Loose ones stay, as a true site may need them."""
    every = [pooled, *each]
    blanks = np.array([tolerances.blanks for tolerances in every], float)
    repeats = np.array([[limit or np.inf for limit in t.repeats] for t in every])
    reach = np.array([tolerances.reach for tolerances in every])
    most_blanks, most_repeats, furthest = (
        np.maximum(limits[0], np.median(limits[1:], axis=0)) for limits in (blanks, repeats, reach)
    )
    return Tolerances(
        blanks=tuple(most_blanks.astype(int).tolist()),
        repeats=tuple(np.nan_to_num(most_repeats, posinf=0).astype(int).tolist()),
        reach=tuple(furthest.tolist()),
    )


def _near(pooled: ScoreTail, each: list[ScoreTail]) -> ScoreTail:
    median = np.median([(tail.start, tail.scale) for tail in each], axis=0)
    start, scale = np.clip((pooled.start, pooled.scale), median / TAIL_RATIO, median * TAIL_RATIO)
    return ScoreTail(start=float(start), scale=float(scale))
