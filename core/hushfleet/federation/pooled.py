"""The same training with all files on one machine, to compare with the fleet's."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import dataset_statistics
from hushfleet.federation.local_dataset import LocalDataset, without_wild_labels
from hushfleet.federation.local_trainer import LocalTrainer
from hushfleet.job import DatasetStatistics, Job, RoundReport, Start, TrainedModel
from hushfleet.ml import export, least_squares, magnitudes, tasks
from hushfleet.ml.column_profile import ColumnProfile
from hushfleet.ml.config import JobConfig
from hushfleet.ml.normal import FleetNormal
from hushfleet.support.clock import SYSTEM_CLOCK, Clock


def pool(
    job_config: JobConfig, sites: Mapping[str, list[Recording]]
) -> tuple[list[Recording], int | None]:
    """Return all of the sites' recordings in the fleet's units, and how many sites were far."""
    schema = job_config.data
    if job_config.is_private:
        return [recording for site in sites.values() for recording in site], None
    if schema.regression:
        sites = {name: without_wild_labels(site) for name, site in sites.items()}
    profiles = {name: ColumnProfile.of(site, schema) for name, site in sites.items()}
    typical = magnitudes.typical(np.sum([profile.votes() for profile in profiles.values()], 0))
    parts = [profile.statistics(typical) for profile in profiles.values()]
    summed = np.sum([part["moments"] for part in parts], 0)
    fleet_scaling = Scaling.from_moments(summed, regression=schema.regression)
    pooled = []
    for name, profile in profiles.items():
        profile.warn_if_far(typical, name)
        own = profile.scaling(fleet_scaling, typical, schema)
        pooled += [
            r if own == fleet_scaling else _converted(r, own, fleet_scaling, schema)
            for r in sites[name]
        ]
    return pooled, sum(int(part["far"][0]) for part in parts)


def _converted(
    recording: Recording, own: Scaling, fleet_scaling: Scaling, schema: Schema
) -> Recording:
    """Return a recording to which the fleet's scaling does what its own would have done."""
    rows = (
        recording.rows - own.mean
    ) / own.deviation * fleet_scaling.deviation + fleet_scaling.mean
    labels = recording.labels
    if schema.regression:
        labels = (labels - own.label_mean) / own.label_deviation
        labels = labels * fleet_scaling.label_deviation + fleet_scaling.label_mean
    return Recording(rows, labels, recording.rate)


def train(
    job_config: JobConfig,
    sites: Mapping[str, list[Recording]],
    report: Callable[[RoundReport], None] = lambda report: None,
    clock: Clock = SYSTEM_CLOCK,
    *,
    start: Start | None = None,
) -> TrainedModel:
    """Train on all sites' recordings, with as many steps a round as they would take together."""
    start = start or Start(export.initial_weights(job_config))
    job = Job(0, job_config, start.scaling)
    schema = job_config.data
    task = tasks.of(schema)
    recordings, far_devices = pool(job_config, sites)
    trainer = LocalTrainer("pool", job, LocalDataset.of(recordings, job_config), start.weights)
    if job_config.is_private:
        statistics = dataset_statistics.checked(None, job)
        turns = 1
    else:
        statistics = dataset_statistics.conclude(trainer.data.statistics(typical=()), 1, job)
        turns = len(sites)
    if schema.is_table:  # sites stop after one pass
        each = job_config.training.steps * job_config.training.batch
        turns = min(turns, max(1, round(sum(map(len, recordings)) / each)))
    if job.solves and job_config.training.rounds:
        _solve(trainer, statistics, len(sites))
    rounds = []
    for number in range(1, job_config.training.rounds + 1):
        began = clock.monotonic()
        tallies = trainer.tally(trainer.network, statistics.scaling, brief=True)
        edge, cloud = task.scores(task.brief(tallies))
        for turn in range(turns):
            trainer.learn(number, statistics, devices=1, turn=turn)
        done = RoundReport(
            number=number,
            devices=1,
            edge_accuracy=edge,
            cloud_accuracy=cloud,
            upload_bytes=0,
            seconds=clock.monotonic() - began,
        )
        rounds.append(done)
        report(done)
    total = trainer.tally(trainer.network, statistics.scaling)
    tallies_normal = not job_config.is_private  # no statistic may come from private data
    return TrainedModel(
        job_config=job_config,
        scaling=statistics.scaling,
        weights=export.weights_of(trainer.network),
        rounds=tuple(rounds),
        normal=FleetNormal.from_tallies(trainer.tally_normal(statistics.scaling), schema)
        if tallies_normal
        else None,
        validation=task.validation(statistics.scaling, total),
        far_devices=far_devices,
    )


def _solve(trainer: LocalTrainer, statistics: DatasetStatistics, sites: int) -> None:
    network = trainer.network
    products = trainer.products(statistics, number=0, sites=sites)
    shape = network.get_buffer(least_squares.WEIGHT).shape
    examples = statistics.mean_examples or 0
    penalty = least_squares.penalty(network.job_config.data, shape[1], examples)
    for name, array in least_squares.Solution.of(products, shape, penalty).as_weights().items():
        network.get_buffer(name).copy_(torch.from_numpy(array))
