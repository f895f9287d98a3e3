"""The same training with all files on one machine, to compare with the fleet's."""

from collections.abc import Callable, Mapping

import numpy as np
import safetensors.torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import dataset_statistics
from hushfleet.federation.local_dataset import LocalDataset, without_wild_labels
from hushfleet.federation.local_trainer import LocalTrainer
from hushfleet.job import Job, RoundReport, TrainedModel
from hushfleet.ml import export, magnitudes, metrics
from hushfleet.ml.column_profile import ColumnProfile
from hushfleet.ml.config import JobConfig
from hushfleet.ml.normal import FleetNormal
from hushfleet.support.clock import SYSTEM_CLOCK, Clock


def pool(
    job_config: JobConfig, sites: Mapping[str, list[Recording]]
) -> tuple[list[Recording], int | None]:
    """Return all of the sites' recordings in the fleet's units, and how many sites were far."""
    schema = job_config.data
    if job_config.privacy.epsilon:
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
) -> TrainedModel:
    """Train on all sites' recordings, with as many steps a round as they would take together."""
    job = Job(0, job_config)
    schema = job_config.data
    recordings, far_devices = pool(job_config, sites)
    trainer = LocalTrainer("pool", job, LocalDataset.of(recordings, job_config))
    trainer.network = export.network_from(job_config, export.initial_weights(job_config))
    if job_config.privacy.epsilon:
        statistics = dataset_statistics.checked(None, job)
        turns = 1
    else:
        statistics = dataset_statistics.conclude(trainer.data.statistics(typical=()), 1, job)
        turns = len(sites)
    if schema.window == 1:  # sites stop after one pass
        each = job_config.training.steps * job_config.training.batch
        turns = min(turns, max(1, round(sum(map(len, recordings)) / each)))
    rounds = []
    for number in range(1, job_config.training.rounds + 1):
        began = clock.monotonic()
        tallies = trainer.tally(trainer.network, statistics.scaling, brief=True)
        edge, cloud = metrics.scores(metrics.brief(tallies))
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
    tallies_normal = not job_config.privacy.epsilon  # no statistic may come from private data
    return TrainedModel(
        job_config=job_config,
        scaling=statistics.scaling,
        weights=safetensors.torch.save(trainer.network.state_dict()),
        rounds=tuple(rounds),
        normal=FleetNormal.from_tallies(trainer.tally_normal(statistics.scaling), schema)
        if tallies_normal
        else None,
        validation=metrics.validation(schema, statistics.scaling, total),
        far_devices=far_devices,
    )
