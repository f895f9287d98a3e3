"""The same training with all files on one machine, to compare with the fleet's."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import safetensors.torch

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import census, magnitudes
from hushfleet.federation.holdings import Holdings, without_wild_labels
from hushfleet.federation.job import Job, Model, RoundReport
from hushfleet.federation.profile import Profile
from hushfleet.federation.site import Site
from hushfleet.models import export, measures
from hushfleet.models.settings import Recipe


def pool(
    recipe: Recipe, sites: Mapping[str, list[Recording]]
) -> tuple[list[Recording], int | None]:
    """Return all of the sites' recordings in the fleet's units, and how many sites were far."""
    schema = recipe.data
    if recipe.privacy.epsilon:
        return [recording for site in sites.values() for recording in site], None
    if schema.regression:
        sites = {name: without_wild_labels(site) for name, site in sites.items()}
    profiles = {name: Profile.of(site, schema) for name, site in sites.items()}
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
    recipe: Recipe,
    sites: Mapping[str, list[Recording]],
    report: Callable[[RoundReport], None] = lambda report: None,
) -> Model:
    """Each round takes as many steps as the sites would take between them."""
    job, schema, private = Job(0, recipe), recipe.data, recipe.privacy.epsilon
    recordings, far_devices = pool(recipe, sites)
    site = Site("pool", job, Holdings.of(recordings, recipe))
    site.network = export.network_from(recipe, export.initial_weights(recipe))
    statistics = site.data.statistics(typical=())
    known = census.checked(None, job) if private else census.conclude(statistics, 1, job)
    rounds, turns = [], 1 if private else len(sites)
    if schema.window == 1:  # sites stop after one pass
        each = recipe.training.steps * recipe.training.batch
        turns = min(turns, max(1, round(sum(map(len, recordings)) / each)))
    for number in range(1, recipe.training.rounds + 1):
        began = time.monotonic()
        edge, cloud = measures.scores(
            measures.brief(site.tally(site.network, known.scaling, brief=True))
        )
        for turn in range(turns):
            site.learn(number, known, 1, turn)
        rounds.append(RoundReport(number, 1, edge, cloud, 0, time.monotonic() - began))
        report(rounds[-1])
    total = site.tally(site.network, known.scaling)
    return Model(
        recipe,
        known.scaling,
        safetensors.torch.save(site.network.state_dict()),
        tuple(rounds),
        measures.anomaly_threshold(total),
        measures.validation(schema, known.scaling, total),
        far_devices=far_devices,
    )
