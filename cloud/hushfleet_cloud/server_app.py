"""The Flower ServerApp. It chooses cohorts and drives a job's secure sums, and can read none.

Each sum turns one checkpoint into the next, so a job can carry on from any of them.
"""

import logging
import random
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from msgspec.structs import replace

from hushfleet.access.pki import signing
from hushfleet.federation import lifetime
from hushfleet.federation.lifetime import ATTEMPTS
from hushfleet.job import STATISTICS, Checkpoint, Job, StoredSum, extended
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import CloudError, InputError
from hushfleet_cloud.training.catch_up import Positions
from hushfleet_cloud.training.journal import InlineJournal, Journal
from hushfleet_cloud.training.secure_sum import SecureSum, SumFailed, Total

log = logging.getLogger(__name__)

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run a job on a SuperLink, where its checkpoint is a file."""
    path = Path(str(context.run_config["checkpoint"]))
    run(grid, Checkpoint.load(path), lambda new: files.write(path, new.to_bytes(), replace=True))


def run(
    grid: Grid,
    checkpoint: Checkpoint,
    save: Callable[[Checkpoint], None],
    clock: Clock = SYSTEM_CLOCK,
) -> Checkpoint:
    """Carry on a job whose checkpoints hold its history, and return the last of them."""
    journal = InlineJournal(checkpoint, save)
    carry_on(grid, checkpoint, journal, clock)
    return journal.last


def carry_on(grid: Grid, checkpoint: Checkpoint, journal: Journal, clock: Clock) -> None:
    """Take a job's remaining sums until it is complete or has failed, saving each on the way."""
    job = signing.verify(Job, checkpoint.signed_job, checkpoint.owner)
    driver = _Driver(grid, job, Positions(journal, clock), clock)
    while not checkpoint.ended:
        entries = []
        try:
            refuse_expired(job, clock)
            checkpoint, entry = driver.take_next_sum(checkpoint)
            entries.append(entry)
        except (CloudError, InputError) as error:
            checkpoint = replace(checkpoint, failure=str(error))
        journal.save(checkpoint, entries)


def refuse_expired(job: Job, clock: Clock = SYSTEM_CLOCK) -> None:
    if lifetime.expired(job, clock):
        raise InputError(f"job {job.version} has expired", "Run `hushfleet train` again.")


class _Driver:
    """Takes one job's sums on a Grid."""

    def __init__(self, grid: Grid, job: Job, positions: Positions, clock: Clock) -> None:
        self._grid = grid
        self._job = job
        self._positions = positions
        self._clock = clock
        self._settings = job.job_config.training

    def take_next_sum(self, old: Checkpoint) -> tuple[Checkpoint, bytes]:
        """Return the checkpoint after the next sum, and the sum's entry in the history."""
        number = self._job.first_sum + len(old.contributors)
        began = self._clock.monotonic()
        try:
            total = self._attempt_sum(old, number)
        except CloudError as error:
            if not self._can_go_on_without(old, number, error):
                raise
            log.warning("sum %d is lost: %s", number, error.fault)
            total = Total(sums=(), cells={}, upload_bytes=0)
        seconds = self._clock.monotonic() - began
        entry = StoredSum(total.sums, total.upload_bytes, seconds).to_bytes()
        new = replace(
            old,
            heads=(*old.heads, extended(old.heads[-1], entry)),
            contributors=(*old.contributors, total.devices),
            cells=old.cells | total.cells,
            complete=number == self._job.last_sum,
        )
        return new, entry

    def _can_go_on_without(self, old: Checkpoint, number: int, error: CloudError) -> bool:
        """A job needs its statistics, and not its validation. It can lose a few rounds in a row."""
        if not STATISTICS < number <= self._settings.rounds:
            return number > STATISTICS
        enough = min(ATTEMPTS, self._settings.rounds)
        hopeless = number >= enough and not any([*old.contributors, 0][-enough:])
        return isinstance(error, SumFailed) and error.spent and not hopeless

    def _attempt_sum(self, checkpoint: Checkpoint, number: int) -> Total:
        """Take a sum, and try again if it fails before any device has contributed."""
        unable: set[int] = set()
        attempts_left = ATTEMPTS
        while True:
            nodes = self._await_quorum(unable)
            attempts_left -= 1
            try:
                return self._sum(checkpoint, number, nodes)
            except SumFailed as error:
                unable.update(error.unable)
                # Too few able devices in the first sum means a mistake in the job. In a later one,
                # those that were able before may yet return.
                too_few = len(nodes) - len(unable) < self._settings.min_devices
                mistake = unable and too_few and number == self._job.first_sum
                if error.spent or not attempts_left or mistake:
                    raise

    def _sum(self, checkpoint: Checkpoint, number: int, nodes: list[int]) -> Total:
        secure_sum = SecureSum(self._grid, checkpoint.authority, self._job.job_config)
        timeout_s = self._settings.round_timeout_s
        ready = self._positions.bring_up_to_date(nodes, checkpoint, secure_sum, timeout_s)
        if secure_sum.history_refused and len(ready) < self._settings.min_devices:
            raise CloudError("the devices cannot go on from the job's earlier sums")
        if len(ready) > self._job.max_cohort:
            ready = random.sample(ready, self._job.max_cohort)
        return secure_sum.total(secure_sum.start(ready, number), number, checkpoint.cells)

    def _await_quorum(self, unable: set[int]) -> list[int]:
        """Return the idle nodes, once there are enough besides those known to be unable."""
        settings = self._settings
        deadline = self._clock.monotonic() + ATTEMPTS * settings.round_timeout_s
        while True:
            nodes = list(self._grid.get_node_ids())
            if (count := len(set(nodes) - unable)) >= settings.min_devices:
                return nodes
            if self._clock.monotonic() > deadline:
                raise CloudError(
                    f"{count} devices are ready, and the job needs {settings.min_devices}",
                    "Check `hushfleet status`, or raise round_timeout_s for slow devices.",
                )
            self._clock.sleep(0.1)
