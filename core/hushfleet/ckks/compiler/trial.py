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

    error: float  # the largest that encryption adds on the hardest inputs, over their allowances
    encrypt_ms: float  # processor time, for a full batch
    run_ms: float


def run(
    plan: Plan,
    nodes: circuit.Circuit,
    inputs: precision.HardInputs,
    keys: int = 1,
    requests: int = 3,
) -> Trial:
    """Send some requests under each of some fresh keys. Each fills one group of lanes.

    If the plan takes shorter requests, the shortest is tried too, since it has the most noise.
    """
    rows = min(plan.contract.batch, plan.contract.lanes)
    chosen = np.arange(rows * requests).reshape(requests, rows) % len(inputs.rows)
    replace = msgspec.structs.replace
    unrounded = replace(plan.contract.reply, step=plan.contract.reply.step / 2**30, finish=None)
    program = Program(replace(plan, contract=replace(plan.contract, reply=unrounded)))

    errors, encrypting, running = [], [], []
    for _ in range(keys):
        key = SecretKey.generate(program.plan)
        runner = Runner(program, key.evaluation_keys())
        for some in chosen:
            chunk = inputs.rows[some]
            began = time.process_time()
            request = key.encrypt(chunk)
            sent = time.process_time()
            reply = runner.run(request)
            running.append(time.process_time() - sent)
            encrypting.append(sent - began)
            found = _errors(key.decrypt(reply), nodes, chunk, plan.max_error)
            errors += list(found / inputs.allowances[some])
        if halvings := plan.contract.request.halvings:
            start = inputs.rows[:1, ..., : plan.contract.forms[-1].request.shape[-1]]
            outputs = key.decrypt(runner.run(key.encrypt(start)))
            found = _errors(outputs, circuit.shortened(nodes, halvings), start, plan.max_error)
            errors += list(found / inputs.allowances[0])
    ms = 1e3 * wire.groups(plan.contract, plan.contract.batch)
    return Trial(
        float(max(errors)), ms * statistics.median(encrypting), ms * statistics.median(running)
    )


def _errors(found: Floats, nodes: circuit.Circuit, x: Floats, max_error: float) -> Floats:
    """Return the largest error in each row."""
    expected = circuit.evaluate(nodes, x)[-1]
    errors = np.abs(found.reshape(len(x), -1).T - expected)
    return np.asarray(errors.max(0) / precision.leniency(expected, max_error))
