"""How long devices obey a job. Times are in Unix seconds.

The owner may be offline, and the cloud can withhold the news that a job was stopped. A device
cannot tell the two apart, so it obeys a job until it expires or a newer one is shown. The cloud
gains nothing by finishing a stopped job, since it cannot read the sums.
"""

import math

from hushfleet.job import Declined, Fault, Job
from hushfleet.support.clock import SYSTEM_CLOCK, Clock

# A sum is tried this often while no device has contributed. As many lost rounds in a row end a job.
ATTEMPTS = 3
# The steps after a sum's first take a device milliseconds.
STEP_TIMEOUT_S = 120
_LATER_STEPS = 4
# Beyond its sums, a job has time for devices to join, or for its file to reach a SuperLink by hand.
START_S = 3600
SUPERLINK_START_S = 3 * 86_400
# A device's clock may be this far ahead, and still it refuses nothing that is valid.
CLOCK_SLACK_S = 1800


def expiry(job: Job, clock: Clock = SYSTEM_CLOCK, *, on_superlink: bool = False) -> int:
    """Return when a job that is signed now expires, allowing every try of every sum to time out."""
    timeout_s = job.job_config.training.round_timeout_s
    sum_s = ATTEMPTS * timeout_s + _LATER_STEPS * min(STEP_TIMEOUT_S, timeout_s)
    sums = job.last_sum - job.first_sum + 1
    start_s = SUPERLINK_START_S if on_superlink else START_S
    return math.ceil(clock.now() + start_s + sums * sum_s)


def expired(job: Job, clock: Clock = SYSTEM_CLOCK) -> bool:
    return clock.now() > job.expires


def check_on_device(job: Job, clock: Clock = SYSTEM_CLOCK) -> None:
    """Refuse a job whose time is up by this device's clock."""
    if clock.now() > job.expires + CLOCK_SLACK_S:
        raise Declined(
            Fault.EXPIRED,
            f"job {job.version} has expired",
            "If it is a new job, check this device's clock.",
        )
