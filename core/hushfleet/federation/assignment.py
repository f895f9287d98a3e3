"""What a site needs, besides the weights, to compute its part of one of a job's sums."""

from dataclasses import dataclass

from hushfleet.job import DatasetStatistics
from hushfleet.ml.magnitudes import Typical

# In the validation sum, the baseline model's tallies have this before their names.
BASELINE_PREFIX = "incumbent "


@dataclass(frozen=True)
class Assignment:
    """A device derives all of this from the job's history, and takes none of it from the cloud."""

    number: int  # of the sum within the job
    devices: int  # how many gave the statistics
    statistics: DatasetStatistics | None = None
    baseline: bytes = b""  # the baseline model, for validation
    magnitudes: Typical = ()
    wants_products: bool = False  # for least squares, beside the round's update
