"""Models that are compiled after their requests were made, and run on the same keys."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import hushfleet as hf
from circuits import Apply, in_torch, square, uniform
from hushfleet.ckks import wire
from hushfleet.ml import cloud_plan
from support import untrained_plan


class Stored:
    """A release's plan, and a request of each of two lengths under it."""

    def __init__(self):
        self.plan = untrained_plan()
        self.key = hf.SecretKey.generate(self.plan)
        self.evaluation_keys = self.key.evaluation_keys()
        self.latents = [uniform(1, 16, steps) for steps in (256, 64)]
        self.requests = [self.key.encrypt(x) for x in self.latents]

    def assert_answered_by(self, module, plan):
        runner = hf.Runner(plan, self.evaluation_keys)
        for x, request in zip(self.latents, self.requests, strict=True):
            found = self.key.for_plan(plan).decrypt(runner.run(request))
            np.testing.assert_allclose(found, in_torch(module, x), atol=plan.max_error)


@pytest.fixture(scope="module")
def stored():
    torch.manual_seed(0)
    return Stored()


def test_the_largest_model_of_the_budget_runs_on_stored_requests(stored):
    hidden = nn.Conv1d(16, 64, 4), square(), nn.Conv1d(64, 64, 4, dilation=4), square()
    module = nn.Sequential(*hidden, nn.Conv1d(64, 32, 1))
    plan = cloud_plan.compile_within(stored.plan, module)
    assert plan.max_error == cloud_plan.MAX_SCORE_ERROR
    stored.assert_answered_by(module, plan)


def test_a_model_of_a_model_still_takes_the_first_requests_and_has_replies_of_its_own(stored):
    first = cloud_plan.compile_within(stored.plan, nn.Conv1d(16, 3, 16))
    module = nn.Sequential(nn.Conv1d(16, 4, 16), square(), nn.Conv1d(4, 1, 1))
    second = hf.Plan.from_bytes(cloud_plan.compile_within(first, module).to_bytes())
    stored.assert_answered_by(module, second)
    assert wire.reply_size(second.contract, 1) < 45_000

    # A device that starts on the later plan makes requests that the earlier one takes.
    late = hf.SecretKey.generate(second)
    runner = hf.Runner(second, late.evaluation_keys())
    runner.switch_to(stored.plan)
    reply = runner.run(late.encrypt(stored.latents[0]))
    assert late.for_plan(stored.plan).decrypt(reply).shape == (1, 3, 241)
    with pytest.raises(hf.IntegrityError, match="another plan"):
        late.decrypt(reply)


def test_a_model_that_does_not_fit_is_told_what_to_give_up(stored):
    def compiled(module, **options):
        samples = uniform(4, 16, 256)
        return hf.compile(module, samples, within=stored.plan, **{"max_error": 0.01} | options)

    steep = Apply(lambda x, conv: 100 * conv(x), nn.Conv1d(16, 2, 16))
    with pytest.raises(hf.CompileError, match="Allow an error of") as refusal:
        compiled(steep)
    advised = float(re.search(r"an error of ([\d.]+)", str(refusal.value))[1])
    stored.assert_answered_by(steep, compiled(steep, max_error=advised))

    deep = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Conv1d(16, 16, 1), square())))
    for module, advice in (
        (deep, "5 products in a row.*room for two"),
        (nn.Conv1d(16, 2, 3, padding=1), "no padding"),
    ):
        with pytest.raises(hf.CompileError, match=advice):
            compiled(module)
    with pytest.raises(hf.InputError, match="sets the batch"):
        compiled(steep, batch=2)


def test_any_plan_can_be_compiled_within_if_its_keys_serve():
    samples = uniform(48, 8)
    first = hf.compile(nn.Sequential(nn.Linear(8, 8), square(), nn.Linear(8, 8)), samples)
    key = hf.SecretKey.generate(first)
    module = nn.Sequential(nn.Linear(8, 8), square(), nn.Linear(8, 3))
    later = hf.compile(module, samples, max_error=0.01, within=first)
    reply = hf.Runner(later, key.evaluation_keys()).run(key.encrypt(samples[:1]))
    found = key.for_plan(later).decrypt(reply)
    np.testing.assert_allclose(found, in_torch(module, samples[:1]), atol=0.01)
    with pytest.raises(hf.IntegrityError, match="another plan"):
        key.for_plan(hf.compile(nn.Linear(8, 1), samples))
