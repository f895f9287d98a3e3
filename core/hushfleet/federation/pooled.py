"""The same training with all files on one machine, to compare with the fleet's."""

import time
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
    fleets = Scaling.from_moments(summed, regression=schema.regression)
    pooled = []
    for name, profile in profiles.items():
        profile.warn_if_far(typical, name)
        own = profile.scaling(fleets, typical, schema)
        pooled += [r if own == fleets else _converted(r, own, fleets, schema) for r in sites[name]]
    return pooled, sum(int(part["far"][0]) for part in parts)


def _converted(recording: Recording, own: Scaling, fleets: Scaling, schema: Schema) -> Recording:
    """Return a recording to which the fleet's scaling does what its own would have done."""
    rows = (recording.rows - own.mean) / own.deviation * fleets.deviation + fleets.mean
    labels = recording.labels
    if schema.regression:
        labels = (labels - own.label_mean) / own.label_deviation
        labels = labels * fleets.label_deviation + fleets.label_mean
    return Recording(rows, labels)


def train(
    job_config: JobConfig,
    sites: Mapping[str, list[Recording]],
    report: Callable[[RoundReport], None] = lambda report: None,
) -> TrainedModel:
    """Each round takes as many steps as the sites would take between them."""
    job, schema, private = Job(0, job_config), job_config.data, job_config.privacy.epsilon
    recordings, far_devices = pool(job_config, sites)
    site = LocalTrainer("pool", job, LocalDataset.of(recordings, job_config))
    site.network = export.network_from(job_config, export.initial_weights(job_config))
    statistics = site.data.statistics(typical=())
    known = (
        dataset_statistics.checked(None, job)
        if private
        else dataset_statistics.conclude(statistics, 1, job)
    )
    rounds, turns = [], 1 if private else len(sites)
    if schema.window == 1:  # sites stop after one pass
        each = job_config.training.steps * job_config.training.batch
        turns = min(turns, max(1, round(sum(map(len, recordings)) / each)))
    for number in range(1, job_config.training.rounds + 1):
        began = time.monotonic()
        edge, cloud = metrics.scores(
            metrics.brief(site.tally(site.network, known.scaling, brief=True))
        )
        for turn in range(turns):
            site.learn(number, known, 1, turn)
        rounds.append(RoundReport(number, 1, edge, cloud, 0, time.monotonic() - began))
        report(rounds[-1])
    total = site.tally(site.network, known.scaling)
    return TrainedModel(
        job_config,
        known.scaling,
        safetensors.torch.save(site.network.state_dict()),
        tuple(rounds),
        metrics.anomaly_threshold(total),
        metrics.validation(schema, known.scaling, total),
        far_devices=far_devices,
    )
