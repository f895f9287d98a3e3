"""What one site adds to a job's rounds, and to its validation.

A cloud that has a device's key can choose the model, and it sees whether a device answers. So no
model may make this fail on some readings and not on others.
"""

import functools

import numpy as np
import torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import dataset_statistics, updates
from hushfleet.federation.local_dataset import LocalDataset
from hushfleet.federation.task import BASELINE_PREFIX, Task
from hushfleet.job import DatasetStatistics, Job, TrainedModel
from hushfleet.ml import export, metrics, normal, training
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.magnitudes import Typical
from hushfleet.support.arrays import Arrays, Floats
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

# Each round is scored on only this many windows, so that scoring costs less than training does.
BRIEF_WINDOWS = 1024


class LocalTrainer:
    """One site's copy of the network, for the length of a job."""

    def __init__(self, name: str, job: Job, data: LocalDataset) -> None:
        self.name = name
        self.job = job
        self.data = data
        self.network = Network(job.job_config)
        self._typical: Typical = ()
        self._scaled = functools.lru_cache(1)(
            lambda by: (
                _prepared(data.training, by, job.job_config.data) or [data.training[0].scaled(by)]
            )
        )
        if job.job_config.privacy.epsilon:
            data.profile.warn_if_far(
                dataset_statistics.declared_magnitudes(job.job_config.data), name
            )

    def train(self, task: Task, weights: Floats) -> Arrays:
        """Train from the fleet's weights, and return the update and their score, to be summed."""
        job_config = self.job.job_config
        statistics = self._load(task, weights)
        sums = {}
        if not job_config.privacy.epsilon:
            sums["scores"] = metrics.brief(self.tally(self.network, statistics.scaling, brief=True))
        self.learn(task.number, statistics, task.devices)
        after = torch.cat([parameter.detach().ravel() for parameter in self._parameters()]).numpy()
        update = updates.quantise(
            after - weights,
            weight=dataset_statistics.weight(self.data.counts, statistics),
            max_norm=job_config.training.max_update_norm,
            devices=self.job.max_cohort,
        )
        return sums | update

    def validate(self, task: Task, weights: Floats) -> Arrays:
        """Return the tallies of the fleet's weights, and of the baseline model if there is one."""
        scaling = self._load(task, weights).scaling
        sums = self.tally(self.network, scaling) | self.tally_normal(scaling)
        if self.job.baseline:
            if digest(task.baseline) != self.job.baseline:
                raise IntegrityError("the released model is not the one that the owner named")
            old = TrainedModel.from_bytes(task.baseline)
            tallies = self.tally(export.network_from(old.job_config, old.weights), old.scaling)
            sums |= {BASELINE_PREFIX + name: counts for name, counts in tallies.items()}
        return sums

    def learn(
        self, number: int, statistics: DatasetStatistics, devices: int, turn: int = 0
    ) -> None:
        """Train the network in place for one round. Pooled training takes several turns at each."""
        job_config = self.job.job_config
        only_cloud = self.job.cloud_stage_only
        scaling = self.data.profile.scaling(statistics.scaling, self._typical, job_config.data)
        scaled = self._scaled(scaling)
        if job_config.privacy.epsilon:
            from hushfleet.ml import dp_sgd  # Opacus is slow to load

            dp_sgd.train_round(self.network, scaled, number, cloud_stage_only=only_cloud)
            return
        # With the same batches in two jobs, a replayed round would cancel in their sums.
        seed = [job_config.training.seed, self.job.version, number, turn, *self.name.encode()]
        training.train_round(
            self.network,
            scaled,
            number,
            rng=np.random.default_rng(seed),
            class_weights=statistics.class_weights,
            in_fleet=devices * (statistics.mean_examples or 0),
            cloud_stage_only=only_cloud,
        )

    def tally(self, network: Network, scaling: Scaling, *, brief: bool = False) -> metrics.Tallies:
        """Tally a network's answers on held-out data. It may read only some of the channels."""
        schema = network.job_config.data
        columns = [self.job.job_config.data.channels.index(name) for name in schema.channels]
        scaling = self.data.profile.scaling(scaling, self._typical, schema)
        held = self.data.validation
        if brief:
            rows = BRIEF_WINDOWS * schema.hop + schema.window
            starts = np.cumsum([0, *map(len, held)])
            held = [r[: rows - at] for r, at in zip(held, starts, strict=False) if at < rows]
        narrowed = [Recording(r.rows[:, columns], r.labels, r.rate) for r in held]
        recordings = _prepared(narrowed, scaling, schema)
        return metrics.tally(schema, training.answer(network, recordings) if recordings else None)

    def tally_normal(self, scaling: Scaling) -> Arrays:
        """Tally how the site's sensors behave, in all of its recordings."""
        schema = self.job.job_config.data
        scaling = self.data.profile.scaling(scaling, self._typical, schema)
        recordings = (r.at_rate(scaling.rate) for r in (*self.data.training, *self.data.validation))
        return normal.tally(
            schema, scaling, [r.rows for r in recordings if len(r) >= schema.window]
        )

    def _load(self, task: Task, weights: Floats) -> DatasetStatistics:
        """Put the weights into the network, and return the task's statistics, both checked."""
        parameters = self._parameters()
        if weights.dtype != np.float32 or weights.shape != (sum(p.numel() for p in parameters),):
            raise IntegrityError("the model that was sent does not fit the job")
        torch.nn.utils.vector_to_parameters(torch.tensor(weights), parameters)
        # Under differential privacy, no example may change how another is scaled.
        self._typical = () if self.job.job_config.privacy.epsilon else task.magnitudes
        return dataset_statistics.checked(task.statistics, self.job)

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for _, parameter in sorted(self.network.named_parameters())]


def _prepared(recordings: list[Recording], scaling: Scaling, schema: Schema) -> list[Recording]:
    """Return the recordings as the model reads them, without those too short for a window."""
    resampled = (recording.at_rate(scaling.rate) for recording in recordings)
    return [each.scaled(scaling) for each in resampled if len(each) >= schema.window]
