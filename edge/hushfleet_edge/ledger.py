"""What a device has given to training, kept across restarts: its contributions and its privacy."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from hushfleet import files
from hushfleet.errors import Error, IntegrityError
from hushfleet.federation.job import Declined, Fault, Job
from hushfleet.formats import Document


class _Entries(Document, frozen=True):
    KIND = "training ledger"

    newest: tuple[int, int] = (0, -1)  # the job and the sum that it last contributed to
    spent: dict[int, tuple[float, float, int]] = {}  # noqa: RUF012  (msgspec copies it) by job


class Ledger:
    """Two copies are written before anything is sent, so either alone is up to date."""

    def __init__(self, folder: Path) -> None:
        self._copies = folder / "training-ledger", folder / "training-ledger.copy"

    def admit(self, job: Job, number: int) -> None:
        """Raise unless the device may contribute to this sum."""
        entries = self._load()
        if job.version < entries.newest[0]:
            raise IntegrityError(f"job {job.version} is older than one that this device has run")
        if (job.version, number) <= entries.newest:
            raise Declined(Fault.ALREADY_CONTRIBUTED, f"it has contributed to round {number}")
        privacy = job.recipe.privacy
        if privacy.epsilon and (earlier := entries.spent.keys() - {job.version}):
            from hushfleet.models import private

            whole = private.spending(job.recipe, job.recipe.training.rounds)
            total = private.epsilon([*(entries.spent[v] for v in earlier), whole], privacy.delta)
            if total > (budget := privacy.budget or privacy.epsilon):
                raise Declined(
                    Fault.BUDGET_SPENT,
                    f"this job would bring epsilon to {total:.2f}, and the budget is {budget:g}",
                )

    def record(self, job: Job, number: int) -> None:
        self.admit(job, number)
        entries = replace(self._load(), newest=(job.version, number))
        if job.recipe.privacy.epsilon:
            from hushfleet.models import private

            noise, rate, steps = private.spending(job.recipe, 1)
            before = entries.spent.get(job.version, (noise, rate, 0))[2]
            entries.spent[job.version] = noise, rate, before + steps
        for path in self._copies:
            files.write(path, entries.to_bytes(), replace=True)

    def _load(self) -> _Entries:
        for path in self._copies:
            with contextlib.suppress(Error):
                return _Entries.load(path)
        if any(path.exists() for path in self._copies):
            raise IntegrityError(
                f"{self._copies[0]} and its copy are damaged",
                "Delete both to train again. The device then forgets the privacy that it spent.",
            )
        return _Entries()
