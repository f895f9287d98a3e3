"""What one site adds to a job's rounds, and to its validation.

The cloud chooses the model, and sees whether a device answers. So no model may make this fail on
some readings and not on others.
"""

import functools

import numpy as np
import torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling
from hushfleet.federation import dataset_statistics, updates
from hushfleet.federation.local_dataset import LocalDataset
from hushfleet.federation.task import Task
from hushfleet.job import DatasetStatistics, Job, TrainedModel
from hushfleet.ml import export, metrics, training
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.magnitudes import Typical
from hushfleet.support.arrays import Arrays, Floats
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

# The figure that each round shows must not cost more than the round. The last one reads them all.
BRIEF_WINDOWS = 1024


class LocalTrainer:
    def __init__(self, name: str, job: Job, data: LocalDataset) -> None:
        self.name, self.job, self.data, self.network = name, job, data, Network(job.job_config)
        self._typical: Typical = ()
        self._scaled = functools.lru_cache(1)(lambda by: [r.scaled(by) for r in data.training])
        if job.job_config.privacy.epsilon:
            data.profile.warn_if_far(
                dataset_statistics.declared_magnitudes(job.job_config.data), name
            )

    def train(self, task: Task, weights: Floats) -> Arrays:
        job_config, known = self.job.job_config, self._load(task, weights)
        sums = {}
        if not job_config.privacy.epsilon:
            sums["scores"] = metrics.brief(self.tally(self.network, known.scaling, brief=True))
        self.learn(task.number, known, task.devices)
        after = torch.cat([parameter.detach().ravel() for parameter in self._parameters()]).numpy()
        weight, limit = (
            dataset_statistics.weight(self.data.counts, known),
            job_config.training.max_update_norm,
        )
        return sums | updates.quantise(after - weights, weight, limit, task.devices)

    def validate(self, task: Task, weights: Floats) -> Arrays:
        sums = self.tally(self.network, self._load(task, weights).scaling)
        if self.job.baseline:
            if digest(task.baseline) != self.job.baseline:
                raise IntegrityError("the released model is not the one that the owner named")
            old = TrainedModel.from_bytes(task.baseline)
            tallies = self.tally(export.network_from(old.job_config, old.weights), old.scaling)
            sums |= {f"incumbent {name}": counts for name, counts in tallies.items()}
        return sums

    def learn(self, number: int, known: DatasetStatistics, devices: int, turn: int = 0) -> None:
        """Train the network in place, for one round."""
        job_config, only = self.job.job_config, self.job.cloud_stage_only
        scaled = self._scaled(
            self.data.profile.scaling(known.scaling, self._typical, job_config.data)
        )
        if job_config.privacy.epsilon:
            from hushfleet.ml import dp_sgd

            dp_sgd.train_round(self.network, scaled, number, cloud_stage_only=only)
        else:
            # With the same batches in two jobs, a replayed round would cancel in their sums.
            seed = [job_config.training.seed, self.job.version, number, turn, *self.name.encode()]
            rng = np.random.default_rng(seed)
            weights, in_fleet = known.class_weights, devices * (known.mean_examples or 0)
            training.train_round(
                self.network, scaled, number, rng, weights, in_fleet=in_fleet, cloud_stage_only=only
            )

    def tally(self, network: Network, scaling: Scaling, *, brief: bool = False) -> metrics.Tallies:
        """Validate a network, which may read fewer channels than the job does."""
        schema = network.job_config.data
        columns = [self.job.job_config.data.channels.index(name) for name in schema.channels]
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
        return metrics.tally(schema, training.answer(network, recordings) if recordings else None)

    def _load(self, task: Task, weights: Floats) -> DatasetStatistics:
        parameters = self._parameters()
        if weights.dtype != np.float32 or weights.shape != (sum(p.numel() for p in parameters),):
            raise IntegrityError("the model that was sent does not fit the job")
        torch.nn.utils.vector_to_parameters(torch.tensor(weights), parameters)
        # Under differential privacy, no example may change how another is scaled.
        self._typical = () if self.job.job_config.privacy.epsilon else task.magnitudes
        return dataset_statistics.checked(task.statistics, self.job)

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for _, parameter in sorted(self.network.named_parameters())]
