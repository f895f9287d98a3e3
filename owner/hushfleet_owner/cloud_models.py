"""Named cloud models: new questions of the latents that a release's devices send."""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hushfleet.data.schema import Scaling, Schema
from hushfleet.job import TrainedModel
from hushfleet.ml.config import FrozenEncoder
from hushfleet.release import Release
from hushfleet.support.errors import InputError
from hushfleet_owner import changes, release_files, releases
from hushfleet_owner.folder import Owner
from hushfleet_owner.ledger import CloudModelChange
from hushfleet_owner.progress import OnProgress, Update

if TYPE_CHECKING:
    from torch import nn

# A name is also that of a file, on a disk that may ignore case.
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        hint = "Use up to 64 small letters, digits, - and _."
        raise InputError(f"{name!r:.80} cannot be the name of a cloud model", hint)
    return name


def encoder(owner: Owner, version: int | None) -> Release:
    """Return the release whose latents are meant: this one, or else the fleet's."""
    release = release_files.load(owner, version) if version else releases.in_use(owner)
    if not release:
        raise InputError("there is no release to start from", "Train and release a whole model.")
    if release.cloud_model:
        raise InputError(f"release {version} is a cloud model, and makes no latents")
    return release


def newest(owner: Owner, name: str, base: Release) -> Release | None:
    """Return the version of a cloud model that now answers a release's records."""
    version = release_files.assignments(owner).get((base.version, name))
    return release_files.load(owner, version) if version else None


def release_trained(
    owner: Owner, name: str, model: TrainedModel | None, allow_error: float, progress: OnProgress
) -> Release:
    """Publish a model that the fleet has trained: by default, the last one of this name."""
    from hushfleet.ml import export

    path = owner.cloud_model_path(name)
    if not (model or path.exists()):
        hint = f"Run `hushfleet train JOB --cloud-model {name}`, or give a --module."
        raise InputError(f"no cloud model named {name!r} has been trained", hint)
    model = model or TrainedModel.load(path)
    if not (frozen := model.job_config.model.encoder):
        raise InputError("that is a whole model", "Release it with no cloud model's name.")
    module = export.network_from(model.job_config, model.weights).cloud
    base = encoder(owner, frozen.release)
    return _publish(owner, name, base, model, module, allow_error, progress)


def release_private(
    owner: Owner,
    name: str,
    base: Release,
    module: "nn.Module",
    classes: tuple[str | int, ...],
    allow_error: float,
    progress: OnProgress,
) -> Release:
    """Publish the owner's own module. With one output it is a regression, in its own units."""
    from hushfleet.ml import private_model

    config = base.job_config
    adapted = private_model.on_requests(module, latent=config.model.latent, context=config.context)
    if classes and len(classes) != adapted.outputs:
        raise InputError(f"the module has {adapted.outputs} outputs, for {len(classes)} classes")
    is_regression = adapted.outputs == 1
    try:
        data = Schema(
            channels=config.data.channels,
            label=f"{name} (cloud model)",
            classes=() if is_regression else classes or tuple(range(adapted.outputs)),
            window=config.data.window,
            regression=is_regression,
            rate=config.data.rate,
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    described = replace(
        config,
        data=data,
        model=replace(config.model, encoder=FrozenEncoder(base.version, config.data)),
        privacy=replace(config.privacy, epsilon=None, budget=None),
    )
    scaling = base.scaling.with_label_of(Scaling(mean=(), deviation=()))
    model = TrainedModel(described, scaling, weights=b"", rounds=())
    return _publish(owner, name, base, model, adapted, allow_error, progress)


def retire(owner: Owner, name: str) -> None:
    """Stop a cloud model's work. Its answers so far can still be read."""
    with owner.link() as cloud:
        owner.sync(cloud)
        if not any(a.cloud_model and a.cloud_model.name == name for a in owner.ledger.actions):
            raise InputError(f"there is no cloud model named {name!r}")
        if name in owner.ledger.cloud_models:
            owner.ledger.record("retire", name, cloud_model=CloudModelChange(name, version=0))
            owner.sync(cloud)
        release_files.assign_models(owner, cloud)


def _publish(
    owner: Owner,
    name: str,
    base: Release,
    model: TrainedModel,
    module: "nn.Module",
    allow_error: float,
    progress: OnProgress,
) -> Release:
    progress(Update(f"Compiling it for the requests of release {base.version}, and trying it"))
    plan = releases.compiled_within(base, module, allow_error, progress)
    with owner.link() as cloud:
        version = owner.next_version(cloud, "release")
        made = Release.of(version, replace(model, normal=None), device_stage=b"", plan=plan)
        made = replace(made, cloud_model=name, encoder_id=base.latents_id)
        changes.publish_release_keys(owner, cloud)
        release_files.publish(owner, cloud, made)
        change = CloudModelChange(name, version)
        owner.ledger.record("add model", name, f"as release {version}", cloud_model=change)
        owner.sync(cloud)
        release_files.assign_models(owner, cloud)
    return made
