"""Training a model across the fleet."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from hushfleet.access.pki.certificates import Role
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import lifetime, updates
from hushfleet.job import Checkpoint, Job, RoundReport, TrainedModel
from hushfleet.ml import export
from hushfleet.ml.config import JobConfig
from hushfleet.support import files
from hushfleet.support.errors import CloudError, Error, InputError, Rejected, Unreachable
from hushfleet.support.hashing import digest
from hushfleet.support.retry import persistently
from hushfleet.transport import CALL_TIMEOUT_S, Link
from hushfleet_owner import releases
from hushfleet_owner.folder import Owner
from hushfleet_protos.training_pb2 import RenewRequest, StopRequest, TrainRequest

# A message holds the new model and the released one, and must fit the link's limit.
MAX_PARAMETERS = 4_000_000
_PENDING = "job"  # the file in the owner's folder that holds a job until it is seen to end


class Withheld(Error):
    """A model was trained, but is not offered for release."""


def train(
    owner: Owner,
    job_config: JobConfig,
    report: Callable[[RoundReport], None],
    *,
    cloud_stage_only: bool = False,
    joined: Callable[[int], None] = lambda devices: None,
) -> TrainedModel:
    """Run a job, and keep its model in the owner's folder until it is released.

    If the same job was submitted and never seen to end, this follows that one. If that one turns
    out to have expired before it gave a model, this starts afresh.
    """
    job, weights, baseline = _draft(owner, job_config, cloud_stage_only)
    job = replace(job, leased=True)
    pending = owner.path / _PENDING
    if pending.exists():
        start = Checkpoint.load(pending)
        earlier = _job(owner, start)
        # A job of version 1 is not leased, so it never matches, and is replaced.
        if replace(earlier, version=0, devices=frozenset(), expires=0) == job:
            try:
                return _see_through(owner, start, report, joined)
            except Rejected:
                if not lifetime.expired(earlier):
                    raise
    with Link(owner.admin) as cloud:
        version = owner.next_version(cloud, "train")
    start = _signed(owner, replace(job, version=version), weights, baseline)
    files.write(pending, start.to_bytes(), replace=True)
    return _see_through(owner, start, report, joined)


def _see_through(
    owner: Owner,
    start: Checkpoint,
    report: Callable[[RoundReport], None],
    joined: Callable[[int], None],
) -> TrainedModel:
    """Follow the pending job to its end, and accept its model."""
    pending = owner.path / _PENDING
    try:
        model = _follow(owner, start, report, joined)
    except Unreachable as error:
        hint = "The job carries on when the cloud does. Run this again to follow it."
        raise Unreachable(error.fault, hint) from None
    except (Error, KeyboardInterrupt):
        pending.unlink(missing_ok=True)
        with contextlib.suppress(Error), Link(owner.admin) as cloud:
            cloud.training.Stop(StopRequest(job=_job(owner, start).version), timeout=2)
        raise
    try:
        return _accept(owner, start, model)
    finally:
        pending.unlink(missing_ok=True)


def hand_over(
    owner: Owner, job_config: JobConfig, path: Path, *, cloud_stage_only: bool = False
) -> None:
    """Write a signed job to a file, for a SuperLink to run. It may replace only an expired job."""
    job, weights, baseline = _draft(owner, job_config, cloud_stage_only)
    version = owner.ledger.take_version("train")
    start = _signed(owner, replace(job, version=version), weights, baseline)
    files.write(path, start.to_bytes(), replace=holds_expired_job(owner, path))


def holds_expired_job(owner: Owner, path: Path) -> bool:
    """Whether a SuperLink's file has no model, and can no longer come to have one."""
    if not path.exists():
        return False
    checkpoint = Checkpoint.load(path)
    return not checkpoint.model and lifetime.expired(_job(owner, checkpoint))


def take_back(owner: Owner, path: Path) -> TrainedModel:
    """Accept the model that a SuperLink has left in the job's file."""
    end = Checkpoint.load(path)
    if not end.model:
        raise CloudError(end.failure or f"the job in {path} has not ended")
    return _accept(owner, end, end.model)


def _draft(owner: Owner, job_config: JobConfig, cloud_stage_only: bool) -> tuple[Job, bytes, bytes]:
    """A job with no version yet, its first weights, and the model that it must match."""
    release = releases.in_use(owner)
    baseline = b""
    if release and _comparable(release.job_config.data, job_config.data):
        fixed = release.job_config, release.scaling, release.weights
        baseline = TrainedModel(*fixed, (), release.anomaly_threshold).to_bytes()
    job = Job(0, job_config, baseline=baseline and digest(baseline))
    if not cloud_stage_only:
        scaling = Scaling.from_ranges(job_config.data) if job_config.privacy.epsilon else None
        return replace(job, scaling=scaling), _initial_weights(job_config), baseline
    if not release:
        raise InputError("there is no release to start from", "Train and release a whole model.")
    old, new = release.job_config.data, job_config.data
    if not baseline or (old.channels, old.window) != (new.channels, new.window):
        raise InputError(
            f"the job's channels, label, classes or window differ from release {release.version}'s",
            "Keep them as they were, or train the whole model.",
        )
    job_config = replace(job_config, model=release.job_config.model)
    job = replace(job, job_config=job_config, scaling=release.scaling, cloud_stage_only=True)
    return job, release.weights, baseline


def _initial_weights(job_config: JobConfig) -> bytes:
    weights = export.initial_weights(job_config)
    if (count := len(updates.flatten(weights))) > MAX_PARAMETERS:
        raise InputError(
            f"the model has {count:,} parameters, and a fleet trains at most {MAX_PARAMETERS:,}",
            "Use fewer filters or channels, or a shorter window.",
        )
    return weights


def _comparable(old: Schema, new: Schema) -> bool:
    """Whether a model of the old data can answer the new job's question."""
    same = (old.label.casefold(), old.class_names) == (new.label.casefold(), new.class_names)
    return same and set(old.channels) <= set(new.channels)


def _signed(owner: Owner, job: Job, weights: bytes, baseline: bytes) -> Checkpoint:
    job = job.for_devices(device.public_key for device in owner.ledger.active(Role.DEVICE))
    if (count := len(job.devices)) < (needed := job.job_config.training.min_devices):
        raise InputError(
            f"the job needs {needed} devices with training data, and {count} are enrolled",
            "Run `hushfleet enroll`, or train on this machine with --local.",
        )
    job = replace(job, expires=lifetime.expiry(job))
    return Checkpoint(owner.sign(job), owner.admin.owner, owner.admin.authority, weights, baseline)


def _job(owner: Owner, checkpoint: Checkpoint) -> Job:
    return owner.admin.from_owner(Job, checkpoint.signed_job)


def _follow(
    owner: Owner,
    start: Checkpoint,
    report: Callable[[RoundReport], None],
    joined: Callable[[int], None],
) -> TrainedModel:
    request = TrainRequest()

    def listen() -> TrainedModel:
        request.checkpoint = replace(start, signed_lease=_new_lease(owner, start)).to_bytes()
        with Link(owner.admin) as cloud:
            for progress in cloud.training.Train(request):
                if progress.model:
                    return TrainedModel.from_bytes(progress.model)
                if progress.joined:
                    joined(progress.joined)
                else:
                    report(RoundReport.from_bytes(progress.round))
                    request.reported += 1
        raise Unreachable("the cloud closed the stream before the job ended")

    with _renewing(owner, start):
        return persistently(listen)


@contextlib.contextmanager
def _renewing(owner: Owner, start: Checkpoint) -> Iterator[None]:
    """Keep sending the cloud new leases. It may take several tries to reach the right replica."""
    done = threading.Event()

    def send() -> None:
        if not done.is_set():
            with Link(owner.admin) as cloud:
                request = RenewRequest(lease=_new_lease(owner, start))
                cloud.training.Renew(request, timeout=CALL_TIMEOUT_S)

    def renew() -> None:
        while not done.wait(lifetime.RENEW_S):
            with contextlib.suppress(Error):
                persistently(send)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _new_lease(owner: Owner, start: Checkpoint) -> bytes:
    return owner.sign(lifetime.new_lease(start.signed_job))


def _accept(owner: Owner, checkpoint: Checkpoint, model: TrainedModel) -> TrainedModel:
    """The owner will sign this, so all that the job fixed is its own and not the cloud's word."""
    job = _job(owner, checkpoint)
    model = replace(model, job_config=job.job_config, scaling=job.scaling or model.scaling)
    export.network_from(job.job_config, model.weights)
    if job.cloud_stage_only:
        if digest(checkpoint.baseline) != job.baseline:
            raise CloudError("the job's starting model was altered")
        old = TrainedModel.from_bytes(checkpoint.baseline)
        new = {k: v for k, v in safetensors.numpy.load(model.weights).items() if job.trains(k)}
        weights = safetensors.numpy.save(safetensors.numpy.load(old.weights) | new)
        model = replace(model, weights=weights, anomaly_threshold=old.anomaly_threshold)
    scaling = model.scaling
    if not np.isfinite([*updates.flatten(model.weights), *scaling.mean, *scaling.deviation]).all():
        raise Withheld("the model is not finite, and is not offered for release")
    if reason := _objection(job, model):
        aside = owner.path / "withheld-model"
        files.write(aside, model.to_bytes(), replace=True)
        raise Withheld(
            f"the model is not offered for release: {reason}",
            f"To release it all the same, move {aside} to {owner.model_path}.",
        )
    files.write(owner.model_path, model.to_bytes(), replace=True)
    return model


def _objection(job: Job, model: TrainedModel) -> str | None:
    new, old = model.validation, model.baseline_validation
    if job.baseline and not new and job.last_sum > job.job_config.training.rounds:
        return "it could not be validated against the current release"
    if new and old and new.score < old.score:
        return f"it validates at {new.score:.4f}, and the current release at {old.score:.4f}"
    return None
