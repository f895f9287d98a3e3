"""Training a model across the fleet."""

from collections.abc import Callable

import msgspec

from hushfleet import files
from hushfleet.errors import CloudError
from hushfleet.federation.job import Job, Model, RoundReport
from hushfleet.link import Link
from hushfleet.models import export
from hushfleet.models.settings import Recipe
from hushfleet.owner.folder import Owner
from hushfleet_protos.training_pb2 import TrainRequest


def train(owner: Owner, recipe: Recipe, report: Callable[[RoundReport], None]) -> Model:
    """Run a job, and keep its model in the owner's folder until it is released."""
    with Link(owner.admin) as cloud:
        job = Job(owner.next_version(cloud, "train"), recipe)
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
