"""Releasing the model that was last trained, choosing who runs it, and re-scoring history."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from hushfleet.access.pki.certificates import Role
from hushfleet.ckks.plan import Plan
from hushfleet.job import TrainedModel
from hushfleet.ml import weights
from hushfleet.release import Release, misfit
from hushfleet.rollout import Rollout
from hushfleet.support import files
from hushfleet.support.errors import CompileError, InputError
from hushfleet.transport import BULK_TIMEOUT_S, CALL_TIMEOUT_S, Link
from hushfleet_owner import changes
from hushfleet_owner.folder import Owner
from hushfleet_owner.members import find
from hushfleet_owner.progress import OnProgress, Update, ignore
from hushfleet_protos import releases_pb2 as pb


class Rescoring(NamedTuple):
    release: int
    queued: int  # records
    left: list[str]  # why the records of each other release were not queued


def release(
    owner: Owner,
    to: Sequence[str] = (),
    progress: OnProgress = ignore,
    *,
    model: TrainedModel | None = None,
    allow_error: float = 0,
    new_keys: bool = False,
) -> Release:
    """Compile, sign and publish a model, for all devices or first for some.

    By default it is the one that was last trained.
    """

    def note(text: str) -> None:
        progress(Update(text))

    chosen = model or trained(owner)
    with owner.link() as cloud:
        owner.sync(cloud)
        trial_devices = tuple(find(owner, name, Role.DEVICE).name for name in to)
        if not model:
            trained(owner)  # syncing sets aside a backup's model that the fleet has moved on from
            saved = datetime.fromtimestamp(owner.model_path.stat().st_mtime, UTC)
            note(f"Releasing the last model that was accepted, of {saved:%Y-%m-%d %H:%M} UTC")
        note("Compiling the cloud stage, and trying it under real encryption")
        last = None if new_keys else in_use(owner)
        stage, plan = _compiled(owner, chosen, last, allow_error, note)
        version = owner.next_version(cloud, "release")
        made = Release.of(version, chosen, stage, plan)
        if last:
            what = f"re-score the records of release {last.version}"
            reason = misfit(made, last)
            note(f"It cannot {what}: {reason}." if reason else f"It can {what}.")
        changes.publish_release_keys(owner, cloud)
        signed = sealed(owner, made)
        files.write(owner.release_path(version), signed)
        cloud.releases.Publish(pb.SignedRelease(release=signed), timeout=BULK_TIMEOUT_S)
        _roll_out(owner, cloud, version, trial_devices, progress)
    return made


def sealed(owner: Owner, whole: Release) -> bytes:
    """Return a release as it is published, under the newest keys."""
    return whole.published(
        owner.sign,
        epoch=owner.ledger.release_epoch,
        device_key=owner.release_keys(Role.DEVICE)[-1],
        reader_key=owner.release_keys(Role.READER)[-1],
    )


def trained(owner: Owner) -> TrainedModel:
    """Return the model that was last trained and accepted."""
    if not owner.model_path.exists():
        hint = "Run `hushfleet train` first."
        older = owner.older_model_path
        if older.exists():
            hint += f" {older} is from the backup, and the fleet has trained or released since."
        raise InputError("this folder has no trained model", hint)
    return TrainedModel.load(owner.model_path)


def _compiled(
    owner: Owner,
    model: TrainedModel,
    last: Release | None,
    allow_error: float,
    note: Callable[[str], None],
) -> tuple[bytes, Plan]:
    """Return the device stage and the plan. If they can, they keep the keys of `last`."""
    from hushfleet.ml import cloud_plan, export
    from hushfleet_owner import tuned_plan

    network = export.network_from(model.job_config, model.weights)
    if last and _same_device_stage(last, model):
        stage = last.device_stage  # the same function, as whichever version made it wrote it
    else:
        stage = export.device_stage(network)
    if tuned_plan.is_tuned(owner.path, network):
        note("It uses the plan that `tune` chose.")
    elif last and last.weights == model.weights:
        note(f"It has the same weights as release {last.version}, and keeps that one's keys.")
        return stage, last.plan
    elif last and last.device_stage == stage:
        try:
            return stage, cloud_plan.compile_within(last.plan, network.cloud, allow_error)
        except CompileError as error:
            raise CompileError(
                f"it cannot run on the records of release {last.version}: {error.fault}",
                f"Nothing was released. {error.hint} --allow-error sets that error. "
                "Pass --new-keys if you will not re-score.",
            ) from None
    return stage, tuned_plan.for_release(owner.path, network)


def _same_device_stage(release: Release, model: TrainedModel) -> bool:
    same_input = release.job_config.data.window == model.job_config.data.window
    return same_input and weights.same_device_stage(release.weights, model.weights)


def switch(
    owner: Owner, version: int, to: Sequence[str] = (), progress: OnProgress = ignore
) -> None:
    """Put some devices, or else all, on a published release."""
    with owner.link() as cloud:
        owner.sync(cloud)
        devices = tuple(find(owner, name, Role.DEVICE).name for name in to)
        cloud.releases.Fetch(pb.ReleaseQuery(version=version), timeout=CALL_TIMEOUT_S)
        _roll_out(owner, cloud, version, devices, progress)


def rescore(owner: Owner, version: int | None, devices: Sequence[str]) -> Rescoring:
    """Queue stored latents for a release."""
    with owner.link() as cloud:
        owner.sync(cloud)
        version = version or owner.ledger.rollout.release
        names = [find(owner, name, Role.DEVICE).name for name in devices]
        done = cloud.releases.Rescore(pb.RescoreRequest(release=version, devices=names))
        if done.queued or version in owner.ledger.rescored:
            changes.allow_rescoring(owner, cloud, version)
        if done.queued:
            owner.ledger.record("rescore", f"release {version}", f"{done.queued} records")
            owner.sync(cloud)
    left = [
        f"release {version} does not fit the latents of release {older}: {reason}"
        for older, reason in sorted(done.misfits.items())
    ]
    if left and not done.queued:
        hint = (
            "Go back to that one with `release --use`, train with --cloud-stage-only, and release."
        )
        raise InputError("; ".join(left), hint)
    return Rescoring(release=version, queued=done.queued, left=left)


def in_use(owner: Owner) -> Release | None:
    """Return the fleet's release. A folder that was restored without it gets it from the cloud."""
    rollout = owner.ledger.rollout
    if not (version := rollout.release or rollout.trial):
        return None
    if not owner.release_path(version).exists():
        with owner.link() as cloud:
            owner.fetch_releases(cloud)
        owner.require_release(version)
    published = owner.verify(Release, owner.release_path(version).read_bytes())
    return published.opened(owner.release_keys(Role.DEVICE))


def _roll_out(
    owner: Owner, cloud: Link, release: int, devices: tuple[str, ...], progress: OnProgress
) -> None:
    """Put these devices on a release, beside any other trials. With none named, all run it."""
    before = owner.ledger.rollout
    version = len(owner.ledger.entries) + 1
    if devices:
        rollout = Rollout.of(version, before.release, before.trials_after_moving(devices, release))
    else:
        rollout = Rollout(version, release)
    for ended in sorted(before.trials.keys() - rollout.releases):
        progress(Update(f"This ends the trial of release {ended}."))
    to = ", ".join(devices) or "all devices"
    owner.ledger.record("roll out", f"release {release}", f"to {to}", rollout=rollout)
    owner.sync(cloud)
    cloud.releases.RollOut(pb.SignedRollout(rollout=owner.sign(rollout)), timeout=CALL_TIMEOUT_S)
