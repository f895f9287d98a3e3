"""Deriving a job's model from its history. The owner signs nothing that the cloud computed."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from hushfleet.access.pki import wrapping
from hushfleet.federation import buckets, job_key
from hushfleet.federation.assignment import BASELINE_PREFIX
from hushfleet.federation.buckets import BUCKETS, Bucket
from hushfleet.federation.dataset_statistics import MAX_DEVICE_WEIGHT
from hushfleet.federation.job_state import JobState, Outcome
from hushfleet.job import STATISTICS, Checkpoint, Job, RoundReport, Start, Suspect, TrainedModel
from hushfleet.ml import tasks
from hushfleet.ml.metrics import Validation
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import CloudError, InputError, IntegrityError
from hushfleet_owner import robust_normal
from hushfleet_owner.folder import Owner
from hushfleet_owner.progress import OnProgress, of_round, of_suspect

# A bucket's validation is left out if its score is further than this from the median bucket's, and
# also SCORE_GAP_RATIO times as far as the third bucket's.
SCORE_GAP = 0.15
SCORE_GAP_RATIO = 3


@dataclass(frozen=True)
class Medians:
    """The median bucket's results, which no one liar can choose. None with too few buckets."""

    score: float | None = None
    gain: float | None = None  # over the baseline model


class Derivation:
    """Replays a job's history, entry by entry, and tells of each round once."""

    def __init__(self, owner: Owner, start: Checkpoint, progress: OnProgress) -> None:
        self.job = owner.verify(Job, start.signed_job)
        admin = owner.admin
        wrapped = start.wrapped_keys.get(wrapping.recipient_id(admin.identity.public_key), b"")
        self._key = job_key.unwrap(self.job, wrapped, admin.key)
        self._signed_job = start.signed_job
        self._progress = progress
        self._task = tasks.of(self.job.job_config.data)
        self._told_through = self.job.first_sum - 1
        self._validation: list[Bucket] = []  # the buckets that count toward it
        self._begin(start.history[0] if start.history else b"")

    @property
    def head(self) -> bytes:
        return self._state.head

    @property
    def complete(self) -> bool:
        return self._state.complete

    @property
    def rounds_seen(self) -> int:
        """The most rounds that the cloud has shown, lost ones included."""
        return max(0, self._told_through)

    def take(self, entry: bytes) -> None:
        """Take the next entry. A cloud restored from a backup starts again at the first."""
        if job_key.is_start(self.job, entry):
            return self._begin(entry)
        try:
            outcome = self._state.advance(entry)
        except InputError as error:  # the fleet's data does not suit the job
            raise CloudError(error.fault, error.hint) from None
        except (LookupError, ValueError):  # only a holder of the job key could have made it
            raise IntegrityError("a sum does not have the arrays of this job") from None
        report = None
        if outcome.number > self.job.job_config.training.rounds:
            self._screen_validation(outcome)
            self._validation = outcome.buckets
        elif outcome.number > STATISTICS:
            report = _report(outcome, self._task)
            self._rounds.append(report)
        self._suspects += outcome.suspects
        if outcome.number > self._told_through:
            self._told_through = outcome.number
            if report:
                self._progress(of_round(report, self.job.job_config))
            for suspect in outcome.suspects:
                self._progress(of_suspect(suspect, self.job.job_config))
        return None

    def model(self) -> TrainedModel:
        """Return the model that the complete history gives."""
        state = self._state
        assert state.complete
        assert state.statistics
        model = TrainedModel(
            job_config=self.job.job_config,
            scaling=state.statistics.scaling,
            weights=state.weights,
            rounds=tuple(self._rounds),
            far_devices=state.statistics.far_devices,
            suspects=tuple(self._suspects),
        )
        if self._validation:
            total = buckets.total(self._validation)
            new, old = self._measure(total)
            normal = robust_normal.of(self._possible, self.job.job_config.data)
            model = replace(model, normal=normal, validation=new, baseline_validation=old)
        if self.job.cloud_stage_only and self._baseline and not model.normal:
            model = replace(model, normal=self._baseline.normal)
        return model

    def medians(self) -> Medians:
        measured = [self._measure(bucket.arrays) for bucket in self._possible]
        scores = [new.score for new, _ in measured if new]
        gains = [new.score - old.score for new, old in measured if new and old]
        score, gain = (statistics.median(v) if len(v) >= BUCKETS else None for v in (scores, gains))
        return Medians(score, gain)

    def _begin(self, sealed_start: bytes) -> None:
        self._state = JobState.at_start(self._signed_job, self.job, self._key, sealed_start)
        self.start: Start = job_key.open_start(self.job, self._key, sealed_start)
        baseline = self.start.baseline
        self._baseline = TrainedModel.from_bytes(baseline) if baseline else None
        self._rounds: list[RoundReport] = []
        self._suspects: list[Suspect] = []
        self._possible: list[Bucket] = []  # the validation's buckets, outliers included
        self._validation = []

    def _measure(self, tallies: Arrays) -> tuple[Validation | None, Validation | None]:
        """Return the new model's metrics, and the baseline model's."""
        assert self._state.statistics
        scaling = self._state.statistics.scaling
        new = self._task.validation(scaling, tallies)
        if not self._baseline:
            return new, None
        of_baseline = {
            name.removeprefix(BASELINE_PREFIX): counts
            for name, counts in tallies.items()
            if name.startswith(BASELINE_PREFIX)
        }
        schema = self._baseline.job_config.data
        return new, tasks.of(schema).validation(self._baseline.scaling, of_baseline)

    def _screen_validation(self, outcome: Outcome) -> None:
        """Leave out the buckets whose tallies are impossible, or are far from the other two's."""
        self._possible = [bucket for bucket in outcome.buckets if self._is_possible(bucket)]
        outcome.keep_only(self._possible)
        measured = [self._measure(bucket.arrays) for bucket in self._possible]
        for of_one_model in zip(*measured, strict=True):
            scored = {b: v for b, v in zip(self._possible, of_one_model, strict=True) if v}
            if len(scored) >= BUCKETS:
                outcome.suspect([b for b in _outliers(scored) if b in outcome.buckets])

    def _is_possible(self, bucket: Bucket) -> bool:
        counts = (array for array in bucket.arrays.values() if array.dtype.kind == "i")
        if any((array < 0).any() for array in counts):
            return False
        try:
            measured = self._measure(bucket.arrays)
        except (ValueError, ArithmeticError):  # such as the root of a negative sum of squares
            return False
        return all(each.windows > 0 and each.score <= 1 for each in measured if each)


def _outliers(scored: dict[Bucket, Validation]) -> Iterable[Bucket]:
    """Yield a bucket with a score far from the others', or with enough windows to outweigh them."""
    median = statistics.median(each.score for each in scored.values())
    gaps = {bucket: abs(each.score - median) for bucket, each in scored.items()}
    widest = max(SCORE_GAP, SCORE_GAP_RATIO * statistics.median(gaps.values()))
    windows = {bucket: each.windows / len(bucket.devices) for bucket, each in scored.items()}
    most = MAX_DEVICE_WEIGHT * statistics.median(windows.values())
    return (bucket for bucket in scored if gaps[bucket] > widest or windows[bucket] > most)


def _report(outcome: Outcome, task: tasks.Task) -> RoundReport:
    summed = buckets.total(outcome.buckets).get("scores") if outcome.buckets else None
    edge, cloud = (None, None) if summed is None else task.scores(summed)
    return RoundReport(
        number=outcome.number,
        devices=outcome.devices,
        edge_accuracy=edge,
        cloud_accuracy=cloud,
        upload_bytes=outcome.stored.upload_bytes,
        seconds=outcome.stored.seconds,
    )
