"""Releasing the model that was last trained."""

from hushfleet import files
from hushfleet.errors import InputError
from hushfleet.federation.job import Model
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet.models import cloud_plan, export
from hushfleet.owner.folder import Owner
from hushfleet.release import Release
from hushfleet_protos.releases_pb2 import SignedRelease


def release(owner: Owner) -> Release:
    """Compile and sign the model that was last trained, and publish it to the fleet."""
    if not owner.model_path.exists():
        raise InputError("there is no model to release", "Run `hushfleet train` first.")
    model = Model.load(owner.model_path)
    network = export.network_from(model.recipe, model.weights)
    stage, plan = export.device_stage(network), cloud_plan.for_release(owner.path, network)
    with Link(owner.admin) as cloud:
        version = owner.next_version(cloud, "release")
        made = Release(version, model.recipe, model.scaling, stage, model.weights, plan)
        signed = owner.sign(made)
        files.write(owner.release_path(version), signed)
        cloud.releases.Publish(SignedRelease(release=signed), timeout=CALL_TIMEOUT_S)
    return made
