"""What one site adds to a job's rounds, and to its validation.

The cloud chooses the model, and sees whether a device answers. So no model may make this fail on
some readings and not on others.
"""

import functools

import numpy as np
import torch

from hushfleet.arrays import Floats
from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling
from hushfleet.errors import IntegrityError
from hushfleet.federation import census, updates
from hushfleet.federation.holdings import Holdings
from hushfleet.federation.job import Census, Job, Model, digest
from hushfleet.federation.magnitudes import Typical
from hushfleet.federation.masking import Arrays
from hushfleet.federation.protocol import Task
from hushfleet.models import export, measures, training
from hushfleet.models.network import Network

# The figure that each round shows must not cost more than the round. The last one reads them all.
BRIEF_WINDOWS = 1024


class Site:
    def __init__(self, name: str, job: Job, data: Holdings) -> None:
        self.name, self.job, self.data, self.network = name, job, data, Network(job.recipe)
        self._typical: Typical = ()
        self._scaled = functools.lru_cache(1)(lambda by: [r.scaled(by) for r in data.training])
        if job.recipe.privacy.epsilon:
            data.profile.warn_if_far(census.declared_magnitudes(job.recipe.data), name)

    def train(self, task: Task, weights: Floats) -> Arrays:
        recipe, known = self.job.recipe, self._load(task, weights)
        sums = {}
        if not recipe.privacy.epsilon:
            sums["scores"] = measures.brief(self.tally(self.network, known.scaling, brief=True))
        self.learn(task.number, known, task.devices)
        after = torch.cat([parameter.detach().ravel() for parameter in self._parameters()]).numpy()
        weight, limit = census.weight(self.data.counts, known), recipe.training.max_update_norm
        return sums | updates.quantise(after - weights, weight, limit, task.devices)

    def validate(self, task: Task, weights: Floats) -> Arrays:
        sums = self.tally(self.network, self._load(task, weights).scaling)
        if self.job.incumbent:
            if digest(task.incumbent) != self.job.incumbent:
                raise IntegrityError("the released model is not the one that the owner named")
            old = Model.from_bytes(task.incumbent)
            tallies = self.tally(export.network_from(old.recipe, old.weights), old.scaling)
            sums |= {f"incumbent {name}": counts for name, counts in tallies.items()}
        return sums

    def learn(self, number: int, known: Census, devices: int, turn: int = 0) -> None:
        """Train the network in place, for one round."""
        recipe, only = self.job.recipe, self.job.cloud_stage_only
        scaled = self._scaled(self.data.profile.scaling(known.scaling, self._typical, recipe.data))
        if recipe.privacy.epsilon:
            from hushfleet.models import private

            private.train_round(self.network, scaled, number, cloud_stage_only=only)
        else:
            # With the same batches in two jobs, a replayed round would cancel in their sums.
            seed = [recipe.training.seed, self.job.version, number, turn, *self.name.encode()]
            rng = np.random.default_rng(seed)
            weights, in_fleet = known.class_weights, devices * (known.mean_examples or 0)
            training.train_round(
                self.network, scaled, number, rng, weights, in_fleet=in_fleet, cloud_stage_only=only
            )

    def tally(self, network: Network, scaling: Scaling, *, brief: bool = False) -> measures.Tallies:
        """Validate a network, which may read fewer channels than the job does."""
        schema = network.recipe.data
        columns = [self.job.recipe.data.channels.index(name) for name in schema.channels]
        scaling = self.data.profile.scaling(scaling, self._typical, schema)
        held = self.data.validation
        if brief:
            rows = BRIEF_WINDOWS * schema.hop + schema.window
            starts = np.cumsum([0, *map(len, held)])
            held = [r[: rows - at] for r, at in zip(held, starts, strict=False) if at < rows]
        recordings = [
            Recording(recording.rows[:, columns], recording.labels).scaled(scaling)
            for recording in held
            if len(recording) >= schema.window
        ]
        return measures.tally(schema, training.answer(network, recordings) if recordings else None)

    def _load(self, task: Task, weights: Floats) -> Census:
        parameters = self._parameters()
        if weights.dtype != np.float32 or weights.shape != (sum(p.numel() for p in parameters),):
            raise IntegrityError("the model that was sent does not fit the job")
        torch.nn.utils.vector_to_parameters(torch.tensor(weights), parameters)
        # Under differential privacy, no example may change how another is scaled.
        self._typical = () if self.job.recipe.privacy.epsilon else task.magnitudes
        return census.checked(task.census, self.job)

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for _, parameter in sorted(self.network.named_parameters())]
