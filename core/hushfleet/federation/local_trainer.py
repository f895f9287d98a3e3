"""What one site adds to a job's rounds, and to its validation.

A cloud that has a device's key can choose the model, and it sees whether a device answers. So no
model may make this fail on some readings and not on others.
"""

import functools

import numpy as np
import safetensors.torch
import torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling
from hushfleet.federation import dataset_statistics, robust_solution, updates
from hushfleet.federation.assignment import BASELINE_PREFIX, Assignment
from hushfleet.federation.local_dataset import LocalDataset
from hushfleet.job import DatasetStatistics, Job, TrainedModel
from hushfleet.ml import export, least_squares, metrics, normal, tasks, training
from hushfleet.ml.acc_dtcn.ensemble import Ensemble
from hushfleet.ml.augmentation import Setting
from hushfleet.ml.magnitudes import Typical
from hushfleet.ml.preparation import prepared, with_targets
from hushfleet.ml.split_model import SplitModel
from hushfleet.support.arrays import Arrays, Floats
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

# Each round is scored on only this many windows, so that scoring costs less than training does.
BRIEF_WINDOWS = 1024


class LocalTrainer:
    """One site's copy of the network, for the length of a job."""

    def __init__(self, name: str, job: Job, data: LocalDataset, weights: bytes) -> None:
        """`weights` are the job's, from any round. A user's module is built from them."""
        self.name = name
        self.job = job
        self.data = data
        self.network = export.network_from(job.job_config, weights)
        self._task = tasks.of(job.job_config.data)
        self._typical: Typical = ()
        schema = job.job_config.data
        self._scaled = functools.lru_cache(1)(
            lambda by: (
                prepared(data.training, by, schema) or [with_targets(data.training[0], by, schema)]
            )
        )
        if job.job_config.is_private:
            data.profile.warn_if_far(dataset_statistics.declared_magnitudes(schema), name)

    def train(self, assignment: Assignment, weights: bytes) -> Arrays:
        """Train from the fleet's weights, and return the update and their score, to be summed."""
        job_config = self.job.job_config
        statistics = self._load(assignment, weights)
        sums: Arrays = {}
        if not job_config.is_private:
            tallies = self.tally(self.network, statistics.scaling, brief=True)
            sums["scores"] = self._task.brief(tallies)
        if assignment.wants_products:
            products = self.products(statistics, assignment.number)
            sums[robust_solution.PRODUCTS] = least_squares.packed(products, self.job.max_cohort)
        before = self._summed()
        self.learn(assignment.number, statistics, assignment.devices)
        update = updates.quantise(
            self._summed() - before,
            weight=dataset_statistics.weight(self.data.counts, statistics),
            max_norm=job_config.training.max_update_norm,
            devices=self.job.max_cohort,
        )
        return sums | update

    def products(self, statistics: DatasetStatistics, number: int, sites: int = 1) -> Floats:
        """Return the products for least squares, with a weight of at most 1, as an update has."""
        assert isinstance(self.network, Ensemble)
        setting = self._setting(statistics, devices=1, draw=[number, 0, 1])
        scaled = self._scaled(setting.scaling)
        total = training.products(self.network, scaled, setting, statistics.class_weights, sites)
        full = dataset_statistics.MAX_DEVICE_WEIGHT * (statistics.mean_examples or 1)
        return np.asarray(total / max(least_squares.weight_of(total), full))

    def validate(self, assignment: Assignment, weights: bytes) -> Arrays:
        """Return the tallies of the fleet's weights, and of the baseline model if there is one."""
        scaling = self._load(assignment, weights).scaling
        sums = self.tally(self.network, scaling) | self.tally_normal(scaling)
        if self.job.baseline:
            if digest(assignment.baseline) != self.job.baseline:
                raise IntegrityError("the released model is not the one that the owner named")
            old = TrainedModel.from_bytes(assignment.baseline)
            tallies = self.tally(export.network_from(old.job_config, old.weights), old.scaling)
            sums |= {BASELINE_PREFIX + name: counts for name, counts in tallies.items()}
        return sums

    def learn(
        self, number: int, statistics: DatasetStatistics, devices: int, turn: int = 0
    ) -> None:
        """Train the network in place for one round. Pooled training takes several turns at each."""
        only_cloud = self.job.cloud_stage_only
        setting = self._setting(statistics, devices, draw=[number, turn, 0])
        scaled = self._scaled(setting.scaling)
        if self.job.job_config.is_private:
            from hushfleet.ml import dp_sgd  # Opacus is slow to load

            dp_sgd.train_round(self.network, scaled, number, cloud_stage_only=only_cloud)
            return
        weights = statistics.class_weights
        training.train_round(
            self.network, scaled, number, setting, weights, cloud_stage_only=only_cloud
        )

    def tally(
        self, network: SplitModel, scaling: Scaling, *, brief: bool = False
    ) -> metrics.Tallies:
        """Tally a network's answers on held-out data. It may read only some of the channels."""
        schema = network.job_config.data
        columns = [self.job.job_config.data.channels.index(name) for name in schema.channels]
        scaling = self.data.profile.scaling(scaling, self._typical, schema)
        held = self.data.validation
        if brief:
            rows = BRIEF_WINDOWS * schema.hop + schema.window
            starts = np.cumsum([0, *map(len, held)])
            held = [r[: rows - at] for r, at in zip(held, starts, strict=False) if at < rows]
        else:
            held = [recording[at:] for at in self._task.validation_starts for recording in held]
        narrowed = [Recording(r.rows[:, columns], r.labels, r.rate) for r in held]
        recordings = prepared(narrowed, scaling, schema)
        return tasks.of(schema).tally(training.answer(network, recordings) if recordings else None)

    def tally_normal(self, scaling: Scaling) -> Arrays:
        """Tally how the site's sensors behave, in all of its recordings."""
        schema = self.job.job_config.data
        scaling = self.data.profile.scaling(scaling, self._typical, schema)
        recordings = (r.at_rate(scaling.rate) for r in (*self.data.training, *self.data.validation))
        return normal.tally(
            schema, scaling, [r.rows for r in recordings if len(r) >= schema.window]
        )

    def _load(self, assignment: Assignment, weights: bytes) -> DatasetStatistics:
        """Put the weights into the network, and return the assignment's statistics, checked."""
        self.network.load_state_dict(safetensors.torch.load(weights))
        # Under differential privacy, no example may change how another is scaled.
        self._typical = () if self.job.job_config.is_private else assignment.magnitudes
        return dataset_statistics.checked(assignment.statistics, self.job)

    def _setting(self, statistics: DatasetStatistics, devices: int, draw: list[int]) -> Setting:
        """`draw` tells apart the random numbers of this site's different tasks."""
        config = self.job.job_config
        # With the same batches in two jobs, a replayed round would cancel in their sums.
        seed = [config.training.seed, self.job.version, *draw, *self.name.encode()]
        return Setting(
            schema=config.data,
            scaling=self.data.profile.scaling(statistics.scaling, self._typical, config.data),
            examples=max(1, devices * (statistics.mean_examples or 0)),
            rng=np.random.default_rng(seed),
        )

    def _summed(self) -> Floats:
        return torch.cat([each.detach().ravel() for each in self.network.summed_tensors()]).numpy()
