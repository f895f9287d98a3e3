"""The message that starts each of a job's sums."""

from hushfleet.job import DatasetStatistics
from hushfleet.ml.magnitudes import Typical
from hushfleet.secagg.protocol import Step

# In the validation sum, the baseline model's tallies have this before their names.
BASELINE_PREFIX = "incumbent "


class Task(Step, frozen=True, tag="task"):
    """Asks a device to compute its part of one sum. The device answers with an Offer."""

    signed_job: bytes
    number: int  # of the sum within the job
    devices: int  # how many were asked, which bounds what each may add
    statistics: DatasetStatistics | None = None
    baseline: bytes = b""  # the baseline model, for validation
    magnitudes: Typical = ()
    signed_lease: bytes = b""
