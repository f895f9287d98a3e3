"""What a device has given to training, kept across restarts: its work and its privacy."""

import contextlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hushfleet.job import Declined, Fault, Job
from hushfleet.support.errors import Error, IntegrityError
from hushfleet.support.formats import Document
from hushfleet_edge.storage import ABFile

# How often a device computes one sum. That allows for the cloud's tries, and for two restarts.
MAX_COMPUTATIONS = 10


class _Entries(Document, frozen=True):
    KIND = "training ledger"

    newest: tuple[int, int] = (0, -1)  # the job and the sum that it last contributed to
    # By job: DP-SGD's noise multiplier, sampling rate and steps.
    spent: dict[int, tuple[float, float, int]] = msgspec.field(default_factory=dict)
    seen: int = 0  # the newest job that it has been shown
    computations: dict[int, int] = msgspec.field(default_factory=dict)  # of that job, by sum


class TrainingLedger:
    """Refuses a second contribution to a sum, an older job, and a job over the privacy budget.

    Both copies of its file are written before anything is sent, so either alone is up to date.
    """

    def __init__(self, folder: Path, public_key: bytes = b"") -> None:
        self._public_key = public_key  # by which the owner's account knows this device
        self._file = ABFile(folder / "training-ledger")

    def notice(self, job: Job) -> None:
        """Remember that the owner has signed this job, which retires every older one.

        Raise if it is itself retired.
        """
        entries = self._load()
        _refuse_older(job, entries)
        if job.version > entries.seen:
            self._save(replace(entries, seen=job.version, computations={}))

    def begin(self, job: Job, number: int) -> None:
        """Count one computation of a sum before it starts, or raise if there may be none."""
        self.notice(job)
        entries = self._admit(job, number)
        count = entries.computations.get(number, 0)
        if count >= MAX_COMPUTATIONS:
            raise Declined(Fault.ASKED_TOO_OFTEN, f"it has computed round {number} {count} times")
        self._save(replace(entries, computations=entries.computations | {number: count + 1}))

    def record(self, job: Job, number: int) -> None:
        """Note a contribution, or raise if there may be none."""
        entries = self._admit(job, number)
        later = {n: count for n, count in entries.computations.items() if n > number}
        entries = replace(entries, newest=(job.version, number), computations=later)
        if job.job_config.is_private:
            from hushfleet.ml import dp_sgd

            noise, rate, steps = dp_sgd.spending(job.job_config, 1)
            before = entries.spent.get(job.version, (noise, rate, 0))[2]
            entries.spent[job.version] = noise, rate, before + steps
        self._save(entries)

    def _admit(self, job: Job, number: int) -> _Entries:
        """Return the entries if the device may contribute to this sum, and otherwise raise."""
        entries = self._load()
        _refuse_older(job, entries)
        if (job.version, number) <= entries.newest:
            raise Declined(Fault.ALREADY_CONTRIBUTED, f"it has contributed to round {number}")
        privacy = job.job_config.privacy
        if privacy.epsilon and (earlier := self._spent_before(job, entries)):
            from hushfleet.ml import dp_sgd

            whole = dp_sgd.spending(job.job_config, job.job_config.training.rounds)
            total = dp_sgd.epsilon([*earlier, whole], privacy.delta)
            if total > (budget := privacy.budget or privacy.epsilon):
                raise Declined(
                    Fault.BUDGET_SPENT,
                    f"this job would bring epsilon to {total:.2f}, and the budget is {budget:g}",
                )
        return entries

    def _spent_before(self, job: Job, entries: _Entries) -> list[tuple[float, float, int]]:
        """Return each earlier job's cost by this device's count or its owner's, if that is more."""
        spent = {version: cost for version, cost in entries.spent.items() if version != job.version}
        for charge in job.charges_to(self._public_key):
            if charge.job not in spent or spent[charge.job][2] < charge.steps:
                spent[charge.job] = charge.noise, charge.rate, charge.steps
        return list(spent.values())

    def _save(self, entries: _Entries) -> None:
        self._file.write(entries.to_bytes())

    def _load(self) -> _Entries:
        if data := self._file.read():
            return _Entries.from_bytes(data, str(self._file.path))
        for path in self._file.copies:  # version 0.1.0 wrote each copy as a bare document
            with contextlib.suppress(Error):
                return _Entries.load(path)
        if self._file.lost:
            raise IntegrityError(
                f"{self._file.path} and its copy are damaged",
                "Delete both to train again. The owner's account then says what privacy it spent.",
            )
        return _Entries()


def _refuse_older(job: Job, entries: _Entries) -> None:
    if job.version < max(entries.seen, entries.newest[0]):
        raise IntegrityError(f"job {job.version} is older than one that this device has seen")
