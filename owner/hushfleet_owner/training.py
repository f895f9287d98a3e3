"""Training a model across the fleet."""

import contextlib
import threading
from collections.abc import Iterator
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
from hushfleet.transport import CALL_TIMEOUT_S
from hushfleet_owner import releases
from hushfleet_owner.folder import Owner
from hushfleet_owner.progress import OnProgress, Update, ignore, of_round, tell_of_far_devices
from hushfleet_protos.training_pb2 import RenewRequest, StopRequest, TrainRequest

# A message holds the new model and the released one, and must fit the link's limit.
MAX_PARAMETERS = 4_000_000
_PENDING = "job"  # the file in the owner's folder that holds a job until it is seen to end


class Withheld(Error):
    """A model was trained, but is not offered for release."""


def train(
    owner: Owner,
    job_config: JobConfig,
    progress: OnProgress = ignore,
    *,
    cloud_stage_only: bool = False,
) -> TrainedModel:
    """Run a job, and keep its model in the owner's folder until it is released.

    If the same job was submitted and never seen to end, this follows that one. If that one turns
    out to have expired before it gave a model, this starts afresh.
    """
    progress(Update("Waiting for the devices to join"))
    job, weights, baseline = _draft(owner, job_config, cloud_stage_only)
    job = replace(job, leased=True)
    pending = owner.path / _PENDING
    if pending.exists():
        start = Checkpoint.load(pending)
        earlier = _job(owner, start)
        # A job of version 1 is not leased, so it never matches, and is replaced.
        if replace(earlier, version=0, devices=frozenset(), expires=0) == job:
            try:
                return _see_through(owner, start, progress)
            except Rejected:
                if not lifetime.expired(earlier):
                    raise
    with owner.link() as cloud:
        version = owner.next_version(cloud, "train")
    start = _signed(owner, replace(job, version=version), weights, baseline)
    files.write(pending, start.to_bytes(), replace=True)
    return _see_through(owner, start, progress)


def _see_through(
    owner: Owner,
    start: Checkpoint,
    progress: OnProgress,
) -> TrainedModel:
    """Follow the pending job to its end, and accept its model."""
    pending = owner.path / _PENDING
    try:
        model = _follow(owner, start, progress)
    except Unreachable as error:
        hint = "The job carries on when the cloud does. Run this again to follow it."
        raise Unreachable(error.fault, hint) from None
    except (Error, KeyboardInterrupt):
        pending.unlink(missing_ok=True)
        with contextlib.suppress(Error), owner.link() as cloud:
            cloud.training.Stop(StopRequest(job=_job(owner, start).version), timeout=2)
        raise
    try:
        tell_of_far_devices(model, progress)
        return _accept(owner, start, model)
    finally:
        pending.unlink(missing_ok=True)


def through_superlink(
    owner: Owner, job_config: JobConfig, path: Path, progress: OnProgress, *, cloud_stage_only: bool
) -> TrainedModel | None:
    """Take the model from a SuperLink's file, or if there is no job in it yet, write one."""
    if _holds_expired_job(owner, path):
        progress(Update(f"The job in {path} had expired, so a new one takes its place."))
    elif path.exists():
        model = take_back(owner, path)
        tell_of_far_devices(model, progress)
        return model
    hand_over(owner, job_config, path, cloud_stage_only=cloud_stage_only)
    return None


def hand_over(
    owner: Owner, job_config: JobConfig, path: Path, *, cloud_stage_only: bool = False
) -> None:
    """Write a signed job to a file, for a SuperLink to run. It may replace only an expired job."""
    job, weights, baseline = _draft(owner, job_config, cloud_stage_only)
    version = owner.ledger.take_version("train")
    start = _signed(owner, replace(job, version=version), weights, baseline)
    files.write(path, start.to_bytes(), replace=_holds_expired_job(owner, path))


def _holds_expired_job(owner: Owner, path: Path) -> bool:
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
    """Return a job with no version yet, its first weights, and its baseline model."""
    release = releases.in_use(owner)
    baseline = b""
    if release and _comparable(release.job_config.data, job_config.data):
        baseline = TrainedModel(
            job_config=release.job_config,
            scaling=release.scaling,
            weights=release.weights,
            rounds=(),
            anomaly_threshold=release.anomaly_threshold,
        ).to_bytes()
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
    needed = job.job_config.training.min_devices
    enrolled = len(job.devices)
    if enrolled < needed:
        raise InputError(
            f"the job needs {needed} devices with training data, and {enrolled} are enrolled",
            "Run `hushfleet enroll`, or train on this machine with --local.",
        )
    job = replace(job, expires=lifetime.expiry(job))
    return Checkpoint(
        signed_job=owner.sign(job),
        owner=owner.keys.verifying_key,
        authority=owner.keys.authority,
        weights=weights,
        baseline=baseline,
    )


def _job(owner: Owner, checkpoint: Checkpoint) -> Job:
    return owner.verify(Job, checkpoint.signed_job)


def _follow(
    owner: Owner,
    start: Checkpoint,
    progress: OnProgress,
) -> TrainedModel:
    """Submit a job, and report its rounds until it gives a model, through any reconnections."""
    request = TrainRequest()
    job_config = _job(owner, start).job_config

    def listen() -> TrainedModel:
        request.checkpoint = replace(start, signed_lease=_new_lease(owner, start)).to_bytes()
        with owner.link() as cloud:
            for news in cloud.training.Train(request):
                if news.model:
                    return TrainedModel.from_bytes(news.model)
                if news.joined:
                    text = f"{news.joined} devices have joined, and are reading their data"
                    progress(Update(text))
                else:
                    progress(of_round(RoundReport.from_bytes(news.round), job_config))
                    request.reported += 1
        raise Unreachable("the cloud closed the stream before the job ended")

    with _renewing(owner, start):
        return persistently(listen, owner.clock)


@contextlib.contextmanager
def _renewing(owner: Owner, start: Checkpoint) -> Iterator[None]:
    """Keep sending the cloud new leases. It may take several tries to reach the right replica."""
    done = threading.Event()

    def send() -> None:
        if not done.is_set():
            with owner.link() as cloud:
                request = RenewRequest(lease=_new_lease(owner, start))
                cloud.training.Renew(request, timeout=CALL_TIMEOUT_S)

    def renew() -> None:
        while not done.wait(lifetime.RENEW_S):
            with contextlib.suppress(Error):
                persistently(send, owner.clock)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _new_lease(owner: Owner, start: Checkpoint) -> bytes:
    return owner.sign(lifetime.new_lease(start.signed_job))


def _accept(owner: Owner, checkpoint: Checkpoint, model: TrainedModel) -> TrainedModel:
    """Check a model that the cloud returned, and keep it for release.

    The owner will sign it, so all that the job fixed is taken from the job and not from the cloud.
    """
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
    """Say why a model should not replace the release in use, if there is a reason."""
    new, old = model.validation, model.baseline_validation
    if job.baseline and not new and job.last_sum > job.job_config.training.rounds:
        return "it could not be validated against the current release"
    if new and old and new.score < old.score:
        return f"it validates at {new.score:.4f}, and the current release at {old.score:.4f}"
    return None
