"""Running a plan under real encryption, to see what the models of noise and time only predict."""

import statistics
import time

import msgspec
import numpy as np

from hushfleet.ckks import circuit, wire
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.compiler.planning import precision
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.runtime.program import Program
from hushfleet.ckks.runtime.runner import Runner
from hushfleet.support.arrays import Floats


class Trial(msgspec.Struct, frozen=True):
    """What a trial measured."""

    error: float  # the largest that encryption adds on the hardest samples, before rounding
    encrypt_ms: float  # processor time, for a full batch
    run_ms: float


def run(plan: Plan, nodes: circuit.Circuit, x: Floats, keys: int = 1, requests: int = 3) -> Trial:
    """Send some requests under each of some fresh keys. Each fills one group of lanes.

    If the plan takes shorter requests, the shortest is tried too, since it has the most noise.
    """
    rows = min(plan.contract.batch, plan.contract.lanes)
    chunks = circuit.chunks(precision.hardest(nodes, x, rows * requests), rows)
    replace = msgspec.structs.replace
    unrounded = replace(plan.contract.reply, step=plan.contract.reply.step / 2**30)
    program = Program(replace(plan, contract=replace(plan.contract, reply=unrounded)))

    errors, encrypting, running = [], [], []
    for _ in range(keys):
        key = SecretKey.generate(program.plan)
        runner = Runner(program, key.evaluation_keys())
        for chunk in chunks:
            began = time.process_time()
            request = key.encrypt(chunk)
            sent = time.process_time()
            reply = runner.run(request)
            running.append(time.process_time() - sent)
            encrypting.append(sent - began)
            errors.append(_error(key.decrypt(reply), nodes, chunk))
        if halvings := plan.contract.request.halvings:
            start = chunks[0][..., : plan.contract.forms[-1].request.shape[-1]]
            found = key.decrypt(runner.run(key.encrypt(start)))
            errors.append(_error(found, circuit.shortened(nodes, halvings), start))
    ms = 1e3 * wire.groups(plan.contract, plan.contract.batch)
    return Trial(max(errors), ms * statistics.median(encrypting), ms * statistics.median(running))


def _error(found: Floats, nodes: circuit.Circuit, x: Floats) -> float:
    return float(np.abs(found.reshape(len(x), -1) - circuit.evaluate(nodes, x)[-1].T).max())
