"""Training a model across the fleet, and releasing it."""

from collections.abc import Callable

import msgspec

from hushfleet import files
from hushfleet.errors import CloudError, InputError
from hushfleet.federation.job import Job, Model, RoundReport
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet.models import export
from hushfleet.models.settings import Recipe
from hushfleet.owner.folder import Owner
from hushfleet.release import Release
from hushfleet_protos.reading_pb2 import StatusQuery
from hushfleet_protos.releases_pb2 import SignedRelease
from hushfleet_protos.training_pb2 import TrainRequest


def train(owner: Owner, recipe: Recipe, report: Callable[[RoundReport], None]) -> Model:
    """Run a job, and keep its model in the owner's folder until it is released."""
    with Link(owner.admin) as cloud:
        job = Job(_next_version(owner, cloud, "train"), recipe)
        request = TrainRequest(job=owner.sign(job), weights=export.initial_weights(recipe))
        for progress in cloud.training.Train(request):
            if progress.round:
                report(RoundReport.from_bytes(progress.round))
                continue
            # The owner will sign this, so the recipe is its own and not the cloud's word.
            model = msgspec.structs.replace(Model.from_bytes(progress.model), recipe=recipe)
            files.write(owner.model_path, model.to_bytes(), replace=True)
            return model
    raise CloudError("the job ended without a model", "See the cloud's log.")


def release(owner: Owner) -> Release:
    """Compile and sign the model that was last trained, and publish it to the fleet."""
    if not owner.model_path.exists():
        raise InputError("there is no model to release", "Run `hushfleet train` first.")
    model = Model.load(owner.model_path)
    network = export.network_from(model.recipe, model.weights)
    stage, plan = export.device_stage(network), export.cloud_plan(network)
    with Link(owner.admin) as cloud:
        version = _next_version(owner, cloud, "release")
        made = Release(version, model.recipe, model.scaling, stage, model.weights, plan)
        signed = owner.sign(made)
        files.write(owner.release_path(version), signed)
        cloud.releases.Publish(SignedRelease(release=signed), timeout=CALL_TIMEOUT_S)
    return made


def _next_version(owner: Owner, cloud: Link, verb: str) -> int:
    """A version is recorded before it is signed, so that none is ever signed twice."""
    cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S)  # a stopped cloud wastes none
    version = len(owner.actions(verb)) + 1
    owner.record(verb, str(version))
    return version
