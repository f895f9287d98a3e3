"""How long devices obey a job: until it expires, and only while its owner follows it.

The cloud can withhold the news that a job was stopped or replaced. So a device does not wait for
that news: it asks for a lease, which is the owner's recent signature that the job is still wanted.
Times are in Unix seconds.
"""

import math

from hushfleet.access.pki.credentials import Credentials
from hushfleet.job import Declined, Fault, Job
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document
from hushfleet.support.hashing import digest

# A sum is tried this often while no device has contributed. As many lost rounds in a row end a job.
ATTEMPTS = 3
# The steps after a sum's first take a device milliseconds.
STEP_TIMEOUT_S = 120
_LATER_STEPS = 4
# Beyond its sums, a job has time for devices to join, or for its file to reach a SuperLink by hand.
START_S = 3600
SUPERLINK_START_S = 3 * 86_400
# How long a lease lasts, and how often the owner signs a new one.
LEASE_S = 3600
RENEW_S = 300
# A device's clock may be this far ahead, and still it refuses nothing that is valid.
CLOCK_SLACK_S = 1800


class Lease(Document, frozen=True):
    """Signed by the owner again and again, for as long as it follows a job."""

    KIND = "job lease"

    job: bytes  # the digest of the signed job
    until: int


def expiry(job: Job, clock: Clock = SYSTEM_CLOCK) -> int:
    """Return when a job that is signed now expires, allowing every try of every sum to time out."""
    timeout_s = job.job_config.training.round_timeout_s
    sum_s = ATTEMPTS * timeout_s + _LATER_STEPS * min(STEP_TIMEOUT_S, timeout_s)
    sums = job.last_sum - job.first_sum + 1
    start_s = START_S if job.leased else SUPERLINK_START_S
    return math.ceil(clock.now() + start_s + sums * sum_s)


def expired(job: Job, clock: Clock = SYSTEM_CLOCK) -> bool:
    return clock.now() > job.expires


def new_lease(signed_job: bytes, clock: Clock = SYSTEM_CLOCK) -> Lease:
    return Lease(job=digest(signed_job), until=math.ceil(clock.now() + LEASE_S))


def open_lease(credentials: Credentials, signed_lease: bytes, signed_job: bytes) -> Lease:
    """Return a lease, having checked that the owner signed it for this job."""
    lease = credentials.from_owner(Lease, signed_lease)
    if lease.job != digest(signed_job):
        raise IntegrityError("the lease is for another job")
    return lease


def check_on_device(job: Job, until: float, clock: Clock = SYSTEM_CLOCK) -> None:
    """Refuse a job whose time is up by this device's clock."""
    if clock.now() > until + CLOCK_SLACK_S:
        raise Declined(
            Fault.EXPIRED,
            f"job {job.version} has expired, or its owner no longer follows it",
            "If it is a new job, check this device's clock.",
        )
