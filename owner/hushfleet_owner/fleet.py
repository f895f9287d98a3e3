"""`hf.Fleet`: all that the owner does. Each of the owner's commands is one call of it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from hushfleet.access.abe.kem import AuditKind
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address
from hushfleet.job import TrainedModel
from hushfleet.ml import job_file
from hushfleet.ml.config import JobConfig
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError
from hushfleet.transport import Transport, mutual_tls
from hushfleet_owner import backup, changes, keys, members, status
from hushfleet_owner.folder import Owner
from hushfleet_owner.progress import OnProgress, Update, ignore
from hushfleet_owner.status import Event, FleetStatus

# Training, releasing and tuning load torch or SEAL, so each is imported by the call that needs it.
if TYPE_CHECKING:
    from torch import nn

    from hushfleet.federation.audit import AttackResult
    from hushfleet.release import Release
    from hushfleet_owner.latents import Encoded
    from hushfleet_owner.rescoring import Rescoring
    from hushfleet_owner.tuning import TunedPlan
    from hushfleet_owner.verification import Verified

V = TypeVar("V", int, int | None)
Location: TypeAlias = str | PathLike[str]
JobSource: TypeAlias = Location | Mapping[str, Any] | JobConfig


class Fleet:
    """A fleet, as its owner sees it. `folder` is from `Fleet.create` or `hushfleet init`.

    It never prompts. If the keys are locked, pass `passphrase` or set HUSHFLEET_PASSPHRASE.
    Bundles are written beside the folder, unless a call names another place. Long calls pass an
    `Update` to `progress`: their own, or else this one.
    """

    def __init__(
        self,
        folder: Location = "owner",
        *,
        passphrase: str | None = None,
        progress: OnProgress = ignore,
        clock: Clock = SYSTEM_CLOCK,
        transport: Transport = mutual_tls,
    ) -> None:
        self.folder = Path(folder)
        self._opened = Owner.open(self.folder, passphrase, clock=clock, transport=transport)
        self._progress = progress

    @classmethod
    def create(
        cls,
        folder: Location = "owner",
        *,
        cloud: str = "127.0.0.1:7450",
        out: Location | None = None,
        passphrase: str | None = None,
        progress: OnProgress = ignore,
    ) -> Self:
        """Make the owner's keys, and the cloud's bundle. `cloud` is where devices will find it."""
        bundle = _bundle_path(Path(folder), "cloud", out)
        Owner.create(Path(folder), Address.parse(cloud), bundle, passphrase)
        return cls(folder, passphrase=passphrase, progress=progress)

    @classmethod
    def restore(
        cls,
        file: Location,
        folder: Location = "owner",
        *,
        passphrase: str | None = None,
        progress: OnProgress = ignore,
    ) -> Self:
        """Make the owner's folder from a backup, and fetch any later actions from the cloud."""
        backup.restore(Path(file), Path(folder), passphrase)
        fleet = cls(folder, passphrase=passphrase, progress=progress)
        if not fleet._owner.try_to_sync():
            warning = "Warning: the cloud did not answer. Run `hushfleet status` before any change."
            progress(Update(warning))
        return fleet

    def backup(self, file: Location) -> Path:
        """Write the owner's folder to one file, which is as secret as the folder."""
        backup.back_up(self._owner, Path(file))
        return Path(file)

    def set_passphrase(self, passphrase: str | None) -> None:
        """Lock the keys with a new passphrase, or with None leave them unlocked."""
        keys.save(self._owner.keys, self.folder / keys.FILE, passphrase, replace=True)

    def enroll(
        self,
        name: str,
        read: str | None = None,
        *,
        signal: str | None = None,
        tags: Sequence[str] = (),
        replace: bool = False,
        out: Location | None = None,
    ) -> Path:
        """Admit a device, and return the path of its bundle.

        `read` and `signal` are the policies for its answers and its archived signal. With
        `replace`, a known device gets a new key, and keeps its history and any policy not given.
        """
        bundle = _bundle_path(self.folder, name, out)
        with members.admitting(self._owner, self._progress) as owner:
            if replace and (old := members.find(owner, name, Role.DEVICE).access):
                access = members.access(read or old.read, signal or old.signal, tags or old.tags)
                changes.replace_device(owner, name, access, bundle)
            elif read is None:
                raise InputError(f"say who may read the answers of {name}, with a read policy")
            else:
                members.enroll(owner, name, read, signal, bundle, tags)
        return bundle

    def enroll_from(
        self,
        table: Location,
        read: str | None = None,
        *,
        signal: str | None = None,
        tags: Sequence[str] = (),
        out: Location | None = None,
    ) -> dict[str, Path]:
        """Admit all of a table's devices or none, and return each one's bundle by name.

        Its columns are `name`, and any of `read`, `signal` and `tags`. The arguments fill blanks.
        """
        folder = self.folder.parent if out is None else Path(out)
        with members.admitting(self._owner, self._progress) as owner:
            devices = members.read_devices(Path(table), read, signal, tags, folder)
            members.enroll_all(owner, devices)
        return {device.name: device.out for device in devices}

    def grant(
        self,
        name: str,
        *attributes: str | Iterable[str],
        auditor: str | None = None,
        kind: AuditKind = "answer",
        out: Location | None = None,
    ) -> Path:
        """Admit a reader with attributes, or an auditor with a policy. Return their bundle."""
        held = [attribute for given in attributes for attribute in _as_list(given)]
        if bool(held) == (auditor is not None):
            raise InputError("give either attributes or an auditor's policy")
        bundle = _bundle_path(self.folder, name, out)
        with members.admitting(self._owner, self._progress) as owner:
            if auditor is None:
                members.grant(owner, name, held, bundle)
            else:
                members.grant_auditor(owner, name, auditor, kind, bundle)
        return bundle

    def revoke(self, *names: str) -> changes.Revocation:
        """Shut readers or devices out, and move the rest of the fleet to new keys."""
        new_keys = changes.revoke(self._owner, *names)
        generation = len(self._owner.ledger.generations)
        return changes.Revocation(revoked=list(names), generation=generation, new_keys=new_keys)

    def renew(self, *, cloud: str | None = None, carry: Location | None = None) -> list[str]:
        """Give every member a fresh certificate, and return their names.

        `cloud` is a new address, where the cloud already answers. With `carry`, the new configs
        are written to that folder, for members that can no longer connect.
        """
        address = Address.parse(cloud) if cloud else None
        if carry:
            changes.renew_by_hand(self._owner, Path(carry), address)
        else:
            changes.renew(self._owner, address)
        return [member.name for member in self._owner.ledger.active()]

    def rekey_cloud(self, out: Location | None = None) -> Path:
        """Give the cloud new keys after a breach, and return the path of its new bundle.

        This needs no cloud. Once one serves with the bundle, members refuse the old keys.
        """
        serial = self._owner.ledger.cloud_serial + 1
        bundle = _bundle_path(self.folder, f"cloud-{serial + 1}", out)
        changes.rekey_cloud(self._owner, bundle)
        return bundle

    def erase(self, name: str) -> int:
        """Delete a device's records, results and keys from the cloud. Return how many records."""
        return changes.erase(self._owner, name)

    def status(self) -> FleetStatus:
        """Return each device's state, and what the cloud holds from it."""
        return status.status(self._owner)

    def audit(self, *, offline: bool = False) -> list[Event]:
        """Return the owner's verified actions, and the cloud's report of reads and refusals."""
        reported = [] if offline else status.cloud_events(self._owner)
        return sorted(status.owner_events(self._owner) + reported, key=lambda event: event.time)

    def train(
        self,
        job: JobSource,
        *,
        module: "nn.Module | None" = None,
        epsilon: float | None = None,
        cloud_stage_only: bool = False,
        give_up_privacy: bool = False,
        cloud_model: str | None = None,
        on_release: int | None = None,
        progress: OnProgress | None = None,
    ) -> TrainedModel:
        """Train a model across the devices. `job` is a TOML file, or its tables as a dict.

        A `module` takes the default model's place, and starts from the weights that it has. The
        model is kept in the folder until it is released. An interrupt stops the job. After a
        private job, one with no epsilon needs `give_up_privacy`.

        With `cloud_model`, only a cloud model of that name is trained, on the latents of the
        release in use or of `on_release`.
        """
        job_config, source = _read_job(job, epsilon, module)
        source = _for_cloud_model(source, cloud_model, on_release)
        from hushfleet_owner import training

        return training.train(
            self._owner,
            job_config,
            progress or self._progress,
            source=source,
            cloud_stage_only=cloud_stage_only,
            give_up_privacy=give_up_privacy,
        )

    def train_on_superlink(
        self,
        job: JobSource,
        file: Location,
        *,
        epsilon: float | None = None,
        cloud_stage_only: bool = False,
        give_up_privacy: bool = False,
        cloud_model: str | None = None,
        on_release: int | None = None,
    ) -> TrainedModel | None:
        """Write the job to a file for a stock Flower SuperLink, and return None.

        Once the SuperLink has run that file, the same call accepts its model and returns it.
        """
        job_config, source = _read_job(job, epsilon, None)
        source = _for_cloud_model(source, cloud_model, on_release)
        from hushfleet_owner import training

        return training.through_superlink(
            self._owner,
            job_config,
            Path(file),
            self._progress,
            source=source,
            cloud_stage_only=cloud_stage_only,
            give_up_privacy=give_up_privacy,
        )

    @staticmethod
    def train_local(
        job: JobSource,
        data: Location,
        *,
        module: "nn.Module | None" = None,
        epsilon: float | None = None,
        out: Location | None = None,
        progress: OnProgress = ignore,
    ) -> TrainedModel:
        """Train on this machine, with no fleet. `data` has a folder or a file for each site."""
        job_config, source = _read_job(job, epsilon, module)
        from hushfleet_owner import local_training

        return local_training.train(
            job_config, source, Path(data), Path(out) if out else None, progress
        )

    @staticmethod
    def audit_privacy(
        job: JobSource,
        data: Location,
        *,
        epsilon: float | None = None,
        progress: OnProgress = ignore,
    ) -> "list[AttackResult]":
        """Run a membership-inference attack on local models: one without DP, and one with it."""
        job_config, source = _read_job(job, None, None)
        from hushfleet_owner import local_training

        return local_training.audit(job_config, source, Path(data), epsilon, progress)

    def tune(
        self, goal: str = "cloud-time,bytes", *, progress: OnProgress | None = None, **options: Any
    ) -> "TunedPlan":
        """Search for the best CKKS parameters for the trained model, which `release` then uses.

        The options are those of `hushfleet tune`, in seconds, bytes, bits a second and hertz.
        """
        from hushfleet_owner import tuning

        return tuning.tune(self._owner, goal, progress or self._progress, **options)

    def release(
        self,
        model: TrainedModel | Location | None = None,
        *,
        to: str | Iterable[str] = (),
        allow_error: float = 0,
        new_keys: bool = False,
        cloud_model: str | None = None,
        module: "nn.Module | str | None" = None,
        weights: "Location | Mapping[str, Any] | None" = None,
        classes: Sequence[str | int] = (),
        on_release: int | None = None,
        progress: OnProgress | None = None,
    ) -> "Release":
        """Compile a model for CKKS, sign it and publish it: by default, the last one trained.

        `to` names devices that try it first. `allow_error` accepts more noise in the scores of a
        model that must run on stored requests, and `new_keys` gives up re-scoring.

        With `cloud_model`, it is a version of that cloud model. That can be a `module` of your own
        over the latents of the release in use or of `on_release`, which only the cloud is sent.
        """
        from hushfleet_owner import cloud_models, releases

        if not 0 <= allow_error <= 1:
            raise InputError(f"allow_error is from 0 to 1, not {allow_error!r}")
        if not isinstance(model, TrainedModel | None):
            model = TrainedModel.load(_as_path(model, "a model is from `train`, or its file"))
        if module is None and (weights is not None or classes or on_release is not None):
            raise InputError("weights, classes and on_release go with a module")
        tell = progress or self._progress
        if cloud_model is not None:
            name = cloud_models.checked_name(cloud_model)
            if to or new_keys or (model and module is not None):
                raise InputError("a cloud model is one model or module, with no trial or new keys")
            if module is None:
                return cloud_models.release_trained(self._owner, name, model, allow_error, tell)
            from hushfleet_owner.first_model import module_from

            base = cloud_models.encoder(self._owner, _as_version(on_release))
            own = module_from(module, weights)
            return cloud_models.release_private(
                self._owner, name, base, own, tuple(classes), allow_error, tell
            )
        if module is not None:
            raise InputError("a module is released as a cloud model, so give it a name")
        return releases.release(
            self._owner,
            _as_list(to),
            tell,
            model=model,
            allow_error=allow_error,
            new_keys=new_keys,
        )

    def use_release(self, version: int, *, to: str | Iterable[str] = ()) -> None:
        """Put the devices in `to`, or else all, on a release that is already published."""
        from hushfleet_owner import releases

        releases.switch(self._owner, _as_version(version), _as_list(to), self._progress)

    def release_in_use(self) -> "Release | None":
        """Return the release that the fleet runs, or None if nothing is released."""
        from hushfleet_owner import releases

        return releases.in_use(self._owner)

    def retire(self, cloud_model: str) -> None:
        """Stop a cloud model from answering any more records. Its answers so far are kept."""
        from hushfleet_owner import cloud_models

        cloud_models.retire(self._owner, cloud_model)

    def latents(
        self,
        recordings: Location,
        label: str = "",
        classes: Sequence[str | int] = (),
        *,
        on_release: int | None = None,
    ) -> "list[Encoded]":
        """Return the latents that a device would send of a file or a folder, with any labels."""
        from hushfleet_owner import cloud_models, latents

        base = cloud_models.encoder(self._owner, _as_version(on_release))
        return latents.encode(base, _as_path(recordings, "recordings are a path"), label, classes)

    def rescore(
        self,
        release: int | None = None,
        *,
        cloud_model: str | None = None,
        devices: str | Iterable[str] = (),
        wait: bool = True,
        progress: OnProgress | None = None,
    ) -> "Rescoring":
        """Run a cloud model, or a release's cloud stage, over stored latents, and `verify` it.

        The default is the fleet's release. The cloud carries on if this is cut off, or does not
        `wait`, and the same call then sees it through.
        """
        from hushfleet_owner import rescoring

        versions = rescoring.versions_meant(self._owner, _as_version(release), cloud_model)
        queued = rescoring.queue(self._owner, versions, _as_list(devices))
        if wait:
            rescoring.wait(self._owner, versions, progress or self._progress)
            self.verify(release, cloud_model=cloud_model, progress=progress)
        return queued

    def verify(
        self,
        release: int | None = None,
        *,
        cloud_model: str | None = None,
        progress: OnProgress | None = None,
    ) -> "list[Verified]":
        """Check a sample of the replies that no device could, and vouch for them all to readers."""
        from hushfleet_owner import rescoring, verification

        versions = rescoring.versions_meant(self._owner, _as_version(release), cloud_model)
        tell = progress or self._progress
        return [verification.verify(self._owner, version, tell) for version in versions]

    def cloud_model_path(self, name: str) -> Path:
        """Where the last model that was trained under this name is kept."""
        return self._opened.cloud_model_path(name)

    @property
    def model_path(self) -> Path:
        """Where the last trained model is kept."""
        return self._opened.model_path

    def release_path(self, version: int) -> Path:
        """Where a signed release is kept."""
        return self._opened.release_path(version)

    def __repr__(self) -> str:
        return f"<Fleet {self.folder}, with its cloud at {self._opened.ledger.cloud}>"

    @property
    def _owner(self) -> Owner:
        """The folder as it is now, since commands may have changed it between two calls."""
        self._opened.ledger.catch_up()
        return self._opened


def _bundle_path(folder: Path, name: str, out: Location | None) -> Path:
    return folder.parent / f"{name}.bundle" if out is None else Path(out)


def _read_job(
    job: JobSource, epsilon: float | None, module: object
) -> tuple[JobConfig, job_file.ModelSource]:
    if isinstance(job, JobConfig) and epsilon is None and module is None:
        return job, job_file.NOTHING_BROUGHT
    given = job if isinstance(job, Mapping) else _as_path(job, "a job is a TOML file, or a dict")
    return job_file.read(given, epsilon=epsilon, module=module)


def _for_cloud_model(
    source: job_file.ModelSource, name: str | None, on_release: int | None
) -> job_file.ModelSource:
    if name == "" or (name is None and on_release is not None):
        raise InputError("a cloud model needs a name")
    return dataclasses.replace(source, cloud_model=name or "", on_release=_as_version(on_release))


def _as_path(given: object, expected: str) -> Path:
    if not isinstance(given, str | PathLike):
        raise InputError(f"{expected}, not {type(given).__name__}")
    return Path(given)


def _as_version(given: V) -> V:
    if given is not None and not (isinstance(given, int) and 1 <= given <= 2**62):
        raise InputError(f"a release's version is a whole number from 1, not {given!r}")
    return given


def _as_list(given: str | Iterable[str]) -> list[str]:
    """One name stands for a list of one, and not for its letters."""
    return [given] if isinstance(given, str) else list(given)
