"""Running a plan under real encryption, to see what the models of noise and time only predict."""

import statistics
import time

import msgspec
import numpy as np

from hushfleet.ckks import circuit, wire
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.compiler.planning import precision
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.runtime.runner import Program, Runner
from hushfleet.support.arrays import Floats


class Trial(msgspec.Struct, frozen=True):
    """What a trial measured."""

    error: float  # the largest that encryption adds on the hardest samples, before rounding
    encrypt_ms: float  # processor time, for a full batch
    run_ms: float


def run(plan: Plan, nodes: circuit.Circuit, x: Floats, keys: int = 1, requests: int = 3) -> Trial:
    """Send some requests under each of some fresh keys. Each fills one group of lanes."""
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
            y = key.decrypt(reply).reshape(len(chunk), -1)
            errors.append(np.abs(y - circuit.evaluate(nodes, chunk)[-1].T).max())
    ms = 1e3 * wire.groups(plan.contract, plan.contract.batch)
    return Trial(
        float(max(errors)), ms * statistics.median(encrypting), ms * statistics.median(running)
    )
