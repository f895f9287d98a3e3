"""What a plan promises beyond the right answer."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

import hushfleet as hf
from circuits import assert_matches_torch, encrypted, head, in_torch, square, uniform
from hushfleet.ckks import wire
from hushfleet.ckks.layout import Layout
from hushfleet.models.network import Network
from support import RECIPE


def test_retrained_weights_run_on_stored_requests_and_keys():
    samples, x = uniform(64, 32), uniform(1, 32, seed=1)
    plan = hf.compile(head(), samples, headroom_bits=3)
    assert plan.headroom_bits >= 3
    key = hf.SecretKey.generate(plan)
    stored_keys, stored_request = key.evaluation_keys(), key.encrypt(x)

    retrained = head()
    for parameter in retrained.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    retrained[0].weight.data[:, 3] = 0
    reply = hf.Runner(hf.recompile(plan, retrained, samples), stored_keys).run(stored_request)
    np.testing.assert_allclose(key.decrypt(reply), in_torch(retrained, x), atol=1e-3)

    retrained[0].weight.data *= 10
    with pytest.raises(hf.CompileError, match="need room for"):
        hf.recompile(plan, retrained, samples)
    with pytest.raises(hf.CompileError, match="do not have the shapes"):
        hf.recompile(plan, nn.Sequential(nn.Linear(32, 60), square(), nn.Linear(60, 6)), samples)


def test_spare_reply_slots_do_not_follow_the_input():
    """A reader who decodes every slot, unrounded, sees the same there for opposite inputs."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(8, 8, 1), square(), nn.Conv1d(8, 3, 40))
    plan = hf.compile(module, uniform(16, 8, 128))
    key, form = hf.SecretKey.generate(plan), plan.contract.reply
    runner = hf.Runner(plan, key.evaluation_keys())
    places = form.sheets.count * form.sheets.block
    spare = np.setdiff1d(np.arange(places), form.sheets.layout.places)
    assert len(spare) > 50

    def everything(x):
        message = wire.parse(wire.Kind.REPLY, plan.contract, runner.run(key.encrypt(x)))
        sheets = replace(form.sheets, layout=Layout(places, 1, 1, 1))
        greedy = replace(
            plan.contract, reply=replace(form, shape=(places,), sheets=sheets, step=1e-12)
        )
        snoop = hf.SecretKey(replace(key._saved, contract=greedy))
        return snoop.decrypt(wire.frame(wire.Kind.REPLY, greedy, key.id, 1, message.body))[0, spare]

    x, y = uniform(1, 8, 128, seed=1), np.zeros((1, 8, 128))
    seen = np.array([[everything(x), everything(y)] for _ in range(6)])
    assert np.abs(seen).max() < plan.max_error
    same, different = seen[1:, 0] - seen[:-1, 0], seen[1:, 0] - seen[:-1, 1]
    assert different.std() < 1.15 * same.std()


@pytest.mark.parametrize("blocks_on_device", [0, 1, 2])
def test_the_cloud_stage_can_start_after_any_block(blocks_on_device):
    torch.manual_seed(0)
    rest = nn.Sequential(*list(Network(RECIPE).cloud)[blocks_on_device:])
    assert_matches_torch(rest, (RECIPE.model.latent, RECIPE.context + 8))


def test_a_stream_gives_the_same_results_wherever_it_is_cut():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(4, 4, 2), square(), nn.Conv1d(4, 2, 2, dilation=2))
    stream, context = uniform(1, 4, 63, seed=1), 3
    for steps in (5, 12, 60):
        pieces = np.concatenate([stream[..., t : t + context + steps] for t in range(0, 60, steps)])
        plan = hf.compile(module, uniform(16, 4, context + steps), batch=len(pieces))
        joined = np.hstack(encrypted(plan, pieces))
        np.testing.assert_allclose(joined, in_torch(module, stream)[0], atol=1e-3)


def test_thousands_of_inputs_are_packed_and_quiet(capfd):
    torch.manual_seed(0)
    plan = assert_matches_torch(nn.Linear(5609, 2), (5609,))
    assert wire.request_size(plan.contract, 1) < 200_000
    assert capfd.readouterr() == ("", "")
