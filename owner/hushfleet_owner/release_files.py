"""The owner's copies of what it has published, and which cloud models run on which releases."""

from hushfleet.access.pki.certificates import Role
from hushfleet.release import Release, misfit
from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet.transport import BULK_TIMEOUT_S, CALL_TIMEOUT_S, Link
from hushfleet_owner.folder import Owner
from hushfleet_protos import releases_pb2 as pb


def sealed(owner: Owner, whole: Release) -> bytes:
    """Return a release as it is published, under the newest keys."""
    return whole.published(
        owner.sign,
        epoch=owner.ledger.release_epoch,
        device_key=owner.release_keys(Role.DEVICE)[-1],
        reader_key=owner.release_keys(Role.READER)[-1],
    )


def publish(owner: Owner, cloud: Link, whole: Release) -> None:
    signed = sealed(owner, whole)
    files.write(owner.release_path(whole.version), signed)
    cloud.releases.Publish(pb.SignedRelease(release=signed), timeout=BULK_TIMEOUT_S)


def load(owner: Owner, version: int) -> Release:
    """Return a release, opened. A folder that was restored without it gets it from the cloud."""
    if not owner.release_path(version).exists():
        if not any(a.verb == "release" and a.subject == str(version) for a in owner.ledger.actions):
            raise InputError(f"there is no release {version}")
        with owner.link() as cloud:
            owner.fetch_releases(cloud)
        owner.require_release(version)
    return _as_published(owner, version).opened(owner.release_keys(Role.DEVICE))


def assignments(owner: Owner) -> dict[tuple[int, str], int]:
    """Return, for each release and cloud model's name, the newest version that fits its records."""
    if not owner.ledger.cloud_models:
        return {}
    versions = sorted(int(path.name) for path in owner.path.glob("releases/[0-9]*"))
    published = [_as_published(owner, version) for version in versions]
    in_use = owner.ledger.cloud_models
    models = [each for each in published if each.version in in_use.get(each.cloud_model, ())]
    return {
        (release.version, model.cloud_model): model.version
        for model in models
        for release in published
        if not release.cloud_model and not misfit(model, release)
    }


def assign_models(owner: Owner, cloud: Link) -> dict[tuple[int, str], int]:
    """Tell the cloud the `assignments`, if there has ever been a cloud model, and return them."""
    if not any(action.cloud_model for action in owner.ledger.actions):
        return {}
    owner.fetch_releases(cloud)
    assigned = assignments(owner)
    pairs = (
        pb.Assignment(release=release, model=model) for (release, _), model in assigned.items()
    )
    cloud.releases.AssignModels(pb.Assignments(assignments=pairs), timeout=CALL_TIMEOUT_S)
    return assigned


def _as_published(owner: Owner, version: int) -> Release:
    return owner.verify(Release, owner.release_path(version).read_bytes())
