"""The same training with all files on one machine, to compare with the fleet's."""

import time
from collections.abc import Callable

import safetensors.torch

from hushfleet.data.recordings import Recording
from hushfleet.federation import census
from hushfleet.federation.holdings import Holdings
from hushfleet.federation.job import Job, Model, RoundReport
from hushfleet.federation.site import Site
from hushfleet.models import export, measures
from hushfleet.models.settings import Recipe


def train(
    recipe: Recipe,
    recordings: list[Recording],
    report: Callable[[RoundReport], None] = lambda report: None,
    *,
    sites: int = 1,
) -> Model:
    """Each round takes as many steps as this many sites would take between them."""
    job, schema, private = Job(0, recipe), recipe.data, recipe.privacy.epsilon
    site = Site("pool", job, Holdings.of(recordings, recipe))
    site.network = export.network_from(recipe, export.initial_weights(recipe))
    known = census.checked(None, job) if private else census.conclude(site.data.statistics, 1, job)
    rounds, turns = [], 1 if private else sites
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
    )
