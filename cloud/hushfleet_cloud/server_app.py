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
from hushfleet.federation.task import Task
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
    """On a SuperLink, the job's checkpoint is a file."""
    path = Path(str(context.run_config["checkpoint"]))
    run(grid, Checkpoint.load(path), lambda new: files.write(path, new.to_bytes(), replace=True))


def run(
    grid: Grid,
    checkpoint: Checkpoint,
    save: Callable[[Checkpoint], None],
    newest_lease: Callable[[], bytes] = lambda: b"",
    clock: Clock = SYSTEM_CLOCK,
) -> Checkpoint:
    job = signing.verify(Job, checkpoint.signed_job, checkpoint.owner)
    while not checkpoint.ended:
        stage = _Stage(grid, job, checkpoint, newest_lease, clock)
        try:
            refuse_expired(job, clock)
            if not checkpoint.statistics:
                checkpoint = stage.count()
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
        self._grid, self._job, self._checkpoint = grid, job, checkpoint
        self._settings = job.job_config.training
        inner = strategy.restore(self._settings, checkpoint.optimizer)
        self._strategy = strategy.SecureAggregation(inner, job.job_config, checkpoint.authority)
        self._arrays = strategy.as_record(updates.flatten(checkpoint.weights))

    def count(self) -> Checkpoint:
        """Take the next of the two sums that give the census: the vote, and then the moments."""
        old, job = self._checkpoint, self._job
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
        old, secure, began = self._checkpoint, self._strategy, self._clock.monotonic()
        number = len(old.rounds) + 1

        def attempt() -> None:
            asked = secure.configure_train(number, self._arrays, ConfigRecord(), self._grid)
            self._arrays, _ = secure.aggregate_train(number, self._exchange(asked))

        try:
            self._persist(number, attempt)
        except SumFailed as error:
            lost = (
                *old.rounds,
                RoundReport(number, 0, None, None, 0, self._clock.monotonic() - began),
            )
            enough = min(ATTEMPTS, self._settings.rounds)
            hopeless = len(lost) >= enough and not any(r.devices for r in lost[-enough:])
            if hopeless or not error.spent:
                raise
            log.warning("round %d is lost: %s", number, error.fault)
            return replace(old, rounds=lost)
        total, seconds = secure.total, self._clock.monotonic() - began
        summed = total.arrays.get("scores")
        edge, cloud = (None, None) if summed is None else metrics.scores(summed)
        report = RoundReport(number, total.devices, edge, cloud, total.upload_bytes, seconds)
        return replace(
            old,
            weights=updates.unflatten(self._arrays["weights"].numpy(), old.weights),
            optimizer=strategy.state_of(secure.inner),
            rounds=(*old.rounds, report),
        )

    def validate(self) -> Checkpoint:
        old, job, secure, number = self._checkpoint, self._job, self._strategy, self._job.last_sum
        assert old.statistics
        model = TrainedModel(
            job.job_config,
            old.statistics.scaling,
            old.weights,
            old.rounds,
            far_devices=old.statistics.far_devices,
        )
        if number == self._settings.rounds:
            return replace(old, model=model)

        def attempt() -> None:
            asked = secure.configure_evaluate(number, self._arrays, ConfigRecord(), self._grid)
            secure.aggregate_evaluate(number, self._exchange(asked))

        try:
            self._persist(number, attempt, old.baseline)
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
            rival = TrainedModel.from_bytes(old.baseline)
            its = {n.removeprefix("incumbent "): total[n] for n in total if "incumbent " in n}
            measured = metrics.validation(rival.job_config.data, rival.scaling, its)
            model = replace(model, baseline_validation=measured)
        return replace(old, model=model)

    def _query(self, number: int) -> Total:
        secure = self._strategy

        def attempt() -> None:
            query = RecordDict({"arrays": strategy.as_record(np.empty(0))})
            asked = (Message(query, node, MessageType.QUERY) for node in self._grid.get_node_ids())
            secure.sum(self._exchange(secure.with_task(asked, self._grid)))

        self._persist(number, attempt)
        return secure.total

    def _persist(self, number: int, attempt: Callable[[], None], baseline: bytes = b"") -> None:
        old = self._checkpoint
        self._strategy.task = Task(
            old.signed_job,
            number,
            devices=0,
            statistics=old.statistics,
            baseline=baseline,
            magnitudes=old.magnitudes,
        )
        unable, first = set[int](), number == self._job.first_sum
        for left in reversed(range(ATTEMPTS)):
            self._await_quorum(unable)
            self._strategy.task = replace(self._strategy.task, signed_lease=self._await_lease())
            try:
                return attempt()
            except SumFailed as error:
                unable.update(error.unable)
                # At first, that is a mistake in the job. Later, the able devices are yet to return.
                too_few = self._strategy.task.devices - len(unable) < self._settings.min_devices
                if error.spent or not left or (unable and too_few and first):
                    raise
        return None

    def _await_quorum(self, unable: set[int]) -> None:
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
