"""A device's part in one of a job's secure sums: the protocol, under the job's rules."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from hushfleet.access.pki.credentials import Credentials
from hushfleet.job import Declined, Fault, Job
from hushfleet.secagg.masking import Unsummable
from hushfleet.secagg.participant import Participant, Session
from hushfleet.secagg.protocol import Step
from hushfleet.support.arrays import Arrays


class Contribution(msgspec.Struct):
    """What a device keeps between the messages of one sum. It never leaves the device."""

    job: Job
    number: int
    session: Session


@dataclass(frozen=True)
class Contributor:
    """A device that joins only cohorts of the job's own devices, and each sum only once.

    Two sums of one round, over cohorts that differ by this device, would give its update away.
    """

    credentials: Credentials
    revoked: Collection[bytes]  # public keys
    record: Callable[[Job, int], None]  # notes a contribution durably, and refuses a second

    def begin(
        self, job: Job, number: int, arrays: Arrays, *, key: bytes, head: bytes
    ) -> Contribution:
        """Start the sum that follows the history with this head, under the job key."""
        with declining_unsummable():
            session = self._participant(job, number).begin(
                arrays,
                shared_key=key,
                task=head,
                min_cohort=job.job_config.training.min_devices,
                max_cohort=job.max_cohort,
            )
        return Contribution(job, number, session)

    def advance(self, contribution: Contribution, step: Step) -> msgspec.Struct:
        """Answer the cloud's next step."""
        participant = self._participant(contribution.job, contribution.number)
        return participant.advance(contribution.session, step)

    def _participant(self, job: Job, number: int) -> Participant:
        return Participant(
            self.credentials,
            revoked=self.revoked,
            invited=job.invites,
            before_contributing=lambda: self.record(job, number),
        )


@contextmanager
def declining_unsummable() -> Iterator[None]:
    """Give values that cannot be summed the fault code by which the cloud explains them."""
    try:
        yield
    except Unsummable as error:
        raise Declined(Fault.NOT_FINITE, error.fault) from None
