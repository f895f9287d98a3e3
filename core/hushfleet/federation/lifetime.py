"""How long devices obey a job: until it expires, and only while its owner follows it.

The cloud can withhold the news that a job was stopped or replaced. It cannot make up the owner's
word that a job is still wanted, so a device asks for that instead. Times are in Unix seconds.
"""

import math
import time

from hushfleet.access.bundles import Credentials
from hushfleet.job import Declined, Fault, Job, digest
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document

# A sum is tried this often while no device has contributed. As many lost rounds in a row end a job.
ATTEMPTS = 3
# The steps after a sum's first take a device milliseconds.
STEP_TIMEOUT_S = 120
_LATER_STEPS = 4
# Beyond its sums, a job has time for devices to join, or for its file to reach a SuperLink by hand.
START_S, SUPERLINK_START_S = 3600, 3 * 86_400
LEASE_S, RENEW_S = 3600, 300
# A device's clock may be this far ahead, and still it refuses nothing that is valid.
CLOCK_SLACK_S = 1800


class Lease(Document, frozen=True):
    """Signed by the owner again and again, for as long as it follows a job."""

    KIND = "job lease"

    job: bytes  # the digest of the signed job
    until: int


def now() -> float:
    return time.time()


def expiry(job: Job) -> int:
    """Return when a job that is signed now expires. Every try of every sum may time out."""
    timeout_s = job.job_config.training.round_timeout_s
    sum_s = ATTEMPTS * timeout_s + _LATER_STEPS * min(STEP_TIMEOUT_S, timeout_s)
    sums = job.last_sum - job.first_sum + 1
    return math.ceil(now() + (START_S if job.leased else SUPERLINK_START_S) + sums * sum_s)


def expired(job: Job) -> bool:
    return now() > job.expires


def new_lease(signed_job: bytes) -> Lease:
    return Lease(job=digest(signed_job), until=math.ceil(now() + LEASE_S))


def open_lease(credentials: Credentials, signed_lease: bytes, signed_job: bytes) -> Lease:
    lease = credentials.from_owner(Lease, signed_lease)
    if lease.job != digest(signed_job):
        raise IntegrityError("the lease is for another job")
    return lease


def check_on_device(job: Job, until: float) -> None:
    """Refuse a job whose time is up by this device's clock."""
    if now() > until + CLOCK_SLACK_S:
        raise Declined(
            Fault.EXPIRED,
            f"job {job.version} has expired, or its owner no longer follows it",
            "If it is a new job, check this device's clock.",
        )
