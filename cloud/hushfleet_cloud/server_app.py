"""The Flower ServerApp: statistics once, rounds of training, then validation, all as secure sums.

Each stage turns one checkpoint into the next, so a job can carry on from any of them.
"""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp
from msgspec.structs import replace

from hushfleet.access.pki import signing
from hushfleet.federation import dataset_statistics, lifetime, updates
from hushfleet.federation.lifetime import ATTEMPTS, Lease
from hushfleet.federation.task import BASELINE_PREFIX, Task
from hushfleet.job import MAGNITUDES, STATISTICS, Checkpoint, Job, RoundReport, TrainedModel
from hushfleet.ml import magnitudes, metrics
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import CloudError, InputError
from hushfleet_cloud.training import strategy
from hushfleet_cloud.training.secure_sum import SumFailed, Total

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
    newest_lease: Callable[[], bytes] = lambda: b"",
    clock: Clock = SYSTEM_CLOCK,
) -> Checkpoint:
    """Carry a job on until it has a model or a failure, saving each checkpoint on the way."""
    job = signing.verify(Job, checkpoint.signed_job, checkpoint.owner)
    while not checkpoint.ended:
        stage = _Stage(grid, job, checkpoint, newest_lease, clock)
        try:
            refuse_expired(job, clock)
            if not checkpoint.statistics:
                checkpoint = stage.gather_statistics()
            elif len(checkpoint.rounds) < job.job_config.training.rounds:
                checkpoint = stage.train()
            else:
                checkpoint = stage.validate()
        except (CloudError, InputError) as error:
            checkpoint = replace(checkpoint, failure=str(error))
        save(checkpoint)
    return checkpoint


def refuse_expired(job: Job, clock: Clock = SYSTEM_CLOCK) -> None:
    if lifetime.expired(job, clock):
        raise InputError(f"job {job.version} has expired", "Run `hushfleet train` again.")


class _Stage:
    """The work that turns one checkpoint into the next."""

    def __init__(
        self,
        grid: Grid,
        job: Job,
        checkpoint: Checkpoint,
        newest_lease: Callable[[], bytes],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._newest_lease = newest_lease
        self._grid = grid
        self._job = job
        self._checkpoint = checkpoint
        self._settings = job.job_config.training
        inner = strategy.restore(self._settings, checkpoint.optimizer)
        self._strategy = strategy.SecureAggregation(inner, job.job_config, checkpoint.authority)
        self._arrays = strategy.as_record(updates.flatten(checkpoint.weights))

    def gather_statistics(self) -> Checkpoint:
        """Take the next of the dataset statistics' two sums: the vote, and then the moments."""
        old = self._checkpoint
        job = self._job
        if job.job_config.privacy.epsilon:
            return replace(old, statistics=dataset_statistics.checked(None, job))
        if not old.magnitudes:
            votes = self._query(MAGNITUDES).arrays["votes"]
            return replace(old, magnitudes=magnitudes.typical(votes))
        total = self._query(STATISTICS)
        return replace(
            old, statistics=dataset_statistics.conclude(total.arrays, total.devices, job)
        )

    def train(self) -> Checkpoint:
        """Run a round. One that fails after devices have contributed is noted as lost."""
        old = self._checkpoint
        secure = self._strategy
        began = self._clock.monotonic()
        number = len(old.rounds) + 1

        def attempt() -> None:
            asked = secure.configure_train(number, self._arrays, ConfigRecord(), self._grid)
            self._arrays, _ = secure.aggregate_train(number, self._exchange(asked))

        try:
            self._attempt_sum(number, attempt)
        except SumFailed as error:
            lost = RoundReport(
                number=number,
                devices=0,
                edge_accuracy=None,
                cloud_accuracy=None,
                upload_bytes=0,
                seconds=self._clock.monotonic() - began,
            )
            rounds = (*old.rounds, lost)
            enough = min(ATTEMPTS, self._settings.rounds)
            hopeless = len(rounds) >= enough and not any(r.devices for r in rounds[-enough:])
            if hopeless or not error.spent:
                raise
            log.warning("round %d is lost: %s", number, error.fault)
            return replace(old, rounds=rounds)
        total = secure.total
        summed = total.arrays.get("scores")
        edge, cloud = (None, None) if summed is None else metrics.scores(summed)
        report = RoundReport(
            number=number,
            devices=total.devices,
            edge_accuracy=edge,
            cloud_accuracy=cloud,
            upload_bytes=total.upload_bytes,
            seconds=self._clock.monotonic() - began,
        )
        return replace(
            old,
            weights=updates.unflatten(self._arrays["weights"].numpy(), old.weights),
            optimizer=strategy.state_of(secure.inner),
            rounds=(*old.rounds, report),
        )

    def validate(self) -> Checkpoint:
        """End the job in a model, with its validation if the job has one and it succeeds."""
        old = self._checkpoint
        job = self._job
        secure = self._strategy
        number = job.last_sum
        assert old.statistics
        model = TrainedModel(
            job_config=job.job_config,
            scaling=old.statistics.scaling,
            weights=old.weights,
            rounds=old.rounds,
            far_devices=old.statistics.far_devices,
        )
        if number == self._settings.rounds:
            return replace(old, model=model)

        def attempt() -> None:
            asked = secure.configure_evaluate(number, self._arrays, ConfigRecord(), self._grid)
            secure.aggregate_evaluate(number, self._exchange(asked))

        try:
            self._attempt_sum(number, attempt, old.baseline)
        except CloudError as error:
            log.warning("the model could not be validated: %s", error.fault)
            return replace(old, model=model)
        total = secure.total.arrays
        model = replace(
            model,
            anomaly_threshold=metrics.anomaly_threshold(total),
            validation=metrics.validation(job.job_config.data, model.scaling, total),
        )
        if old.baseline:
            baseline = TrainedModel.from_bytes(old.baseline)
            tallies = {
                name.removeprefix(BASELINE_PREFIX): counts
                for name, counts in total.items()
                if name.startswith(BASELINE_PREFIX)
            }
            measured = metrics.validation(baseline.job_config.data, baseline.scaling, tallies)
            model = replace(model, baseline_validation=measured)
        return replace(old, model=model)

    def _query(self, number: int) -> Total:
        """Take a sum for which devices need no model."""
        secure = self._strategy

        def attempt() -> None:
            query = RecordDict({"arrays": strategy.as_record(np.empty(0))})
            asked = (Message(query, node, MessageType.QUERY) for node in self._grid.get_node_ids())
            secure.sum(self._exchange(secure.with_task(asked, self._grid)))

        self._attempt_sum(number, attempt)
        return secure.total

    def _attempt_sum(self, number: int, attempt: Callable[[], None], baseline: bytes = b"") -> None:
        """Set the task and make the attempt, again if it fails before any device contributes."""
        old = self._checkpoint
        self._strategy.task = Task(
            old.signed_job,
            number,
            devices=0,
            statistics=old.statistics,
            baseline=baseline,
            magnitudes=old.magnitudes,
        )
        unable: set[int] = set()
        first = number == self._job.first_sum
        for left in reversed(range(ATTEMPTS)):
            self._await_quorum(unable)
            self._strategy.task = replace(self._strategy.task, signed_lease=self._await_lease())
            try:
                return attempt()
            except SumFailed as error:
                unable.update(error.unable)
                # Too few able devices in the first sum means a mistake in the job. In a later one,
                # those that were able before may yet return.
                too_few = self._strategy.task.devices - len(unable) < self._settings.min_devices
                if error.spent or not left or (unable and too_few and first):
                    raise
        return None

    def _await_quorum(self, unable: set[int]) -> None:
        """Wait until enough devices are idle, not counting those that are known to be unable."""
        settings = self._settings
        deadline = self._clock.monotonic() + ATTEMPTS * settings.round_timeout_s
        while (count := len(set(self._grid.get_node_ids()) - unable)) < settings.min_devices:
            if self._clock.monotonic() > deadline:
                raise CloudError(
                    f"{count} devices are ready, and the job needs {settings.min_devices}",
                    "Check `hushfleet status`, or raise round_timeout_s for slow devices.",
                )
            self._clock.sleep(0.1)

    def _await_lease(self) -> bytes:
        """Return a current lease. Devices refuse a job with none, so it waits for its owner."""
        while self._job.leased:
            signed = self._newest_lease()
            refuse_expired(self._job, self._clock)
            if self._clock.now() <= signing.verify(Lease, signed, self._checkpoint.owner).until:
                return signed
            self._grid.get_node_ids()  # which raises once the job is stopped or replaced
            self._clock.sleep(0.5)
        return b""

    def _exchange(self, messages: Iterable[Message]) -> Iterable[Message]:
        return self._grid.send_and_receive(messages, timeout=self._settings.round_timeout_s)
