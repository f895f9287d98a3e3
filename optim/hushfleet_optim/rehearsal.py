"""A plan's trial under real encryption, in a disposable process that loads no torch."""

import sys

import msgspec
import numpy as np

from hushfleet.ckks import circuit
from hushfleet.ckks.compiler import trial
from hushfleet.ckks.plan import Plan
from hushfleet.support.arrays import Floats
from hushfleet_optim import disposable

_KEYS = 2
# The largest of a few errors says little about their tail, so small replies get more requests.
_OUTPUTS, _FEWEST_REQUESTS, _MOST_REQUESTS = 256, 3, 32


class _Script(msgspec.Struct):
    plan: Plan
    samples: bytes


def rehearse(plan: Plan, samples: Floats) -> trial.Trial:
    script = msgspec.msgpack.encode(_Script(plan, samples.astype(np.float64).tobytes()))
    return msgspec.msgpack.decode(disposable.run(__name__, script), type=trial.Trial)


def _perform(script: _Script) -> trial.Trial:
    contract = script.plan.contract
    samples = np.frombuffer(script.samples).reshape(-1, *contract.request.shape)
    outputs = min(contract.batch, contract.lanes) * int(np.prod(contract.reply.shape))
    requests = min(max(_OUTPUTS // outputs, _FEWEST_REQUESTS), _MOST_REQUESTS)
    nodes = circuit.from_bytes(script.plan.circuit)
    return trial.run(script.plan, nodes, samples, _KEYS, requests)


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Script)
    sys.stdout.buffer.write(msgspec.msgpack.encode(_perform(given)))
