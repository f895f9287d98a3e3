"""A plan's trial under real encryption, in a child process that loads no torch."""

import numpy as np

from hushfleet.ckks import circuit
from hushfleet.ckks.compiler import trial
from hushfleet.ckks.compiler.planning.precision import HardInputs
from hushfleet.ckks.plan import Plan
from hushfleet_optim import measuring

_KEYS = 2
# The largest of a few errors says little about their tail, so small replies get more requests.
_OUTPUTS = 256
_FEWEST_REQUESTS = 3
_MOST_REQUESTS = 32


def rehearse(plan: Plan, inputs: HardInputs) -> trial.Trial:
    """Run the plan on the inputs under fresh keys, and return its error and times."""
    return measuring.on_one_thread(_run_trial, plan, inputs)


def _run_trial(plan: Plan, inputs: HardInputs) -> trial.Trial:
    contract = plan.contract
    outputs = min(contract.batch, contract.lanes) * int(np.prod(contract.reply.shape))
    requests = min(max(_OUTPUTS // outputs, _FEWEST_REQUESTS), _MOST_REQUESTS)
    nodes = circuit.from_bytes(plan.circuit)
    return trial.run(plan, nodes, inputs, keys=_KEYS, requests=requests)
