"""Timing each CKKS operation at two levels, to fit its line. `profile.measure` runs this."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace
from scipy.sparse import csr_array

from hushfleet.ckks import circuit, wire
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.compiler.planning import costs, design, precision
from hushfleet.ckks.compiler.planning.chain import Chain
from hushfleet.ckks.compiler.planning.costs import Costs, LinearCost
from hushfleet.ckks.compiler.planning.problem import Problem
from hushfleet.ckks.domain import Domain
from hushfleet.ckks.layout import InputPacking, Layout, OutputPacking
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.ring import bits, modulus_switching
from hushfleet.ckks.ring.parameters import next_prime
from hushfleet.ckks.rotations import KeySet
from hushfleet.ckks.routing import Router
from hushfleet.ckks.runtime import kernels
from hushfleet.ckks.runtime.key_switching import EvaluationKeys
from hushfleet.ckks.runtime.layers import Evaluation
from hushfleet.ckks.runtime.program import Program
from hushfleet.ckks.runtime.rns import Ciphertext, Rns

_LEVELS = {4096: (2, 3), 8192: (2, 5), 16384: (2, 7), 32768: (3, 7)}
_PRIME_BITS = 26
_ROUNDS = 5
# A layer reads each of its weights once, so they come from memory and not from the cache.
_WEIGHT_BYTES = 32 * 2**20
_MATRIX_SHAPES = ((48, 2), (2, 48), (48, 48))  # inputs, outputs

Operation = Callable[[], object]


def costs_by_degree() -> dict[int, Costs]:
    """Time each CKKS operation at each ring degree."""
    return {degree: _costs(degree) for degree in _LEVELS}


def _costs(degree: int) -> Costs:
    low, high = _LEVELS[degree]
    at_low, at_high = _time(_operations(degree, low)), _time(_operations(degree, high))

    def line(name: str, units: Callable[[int], int] = int) -> LinearCost:
        """Fit a line through both timings, unless their noise would give it a negative part."""
        slope = (at_high[name] - at_low[name]) / (units(high) - units(low))
        mean = at_high[name] / units(high)
        slope = min(max(slope, mean / 2), mean)
        return LinearCost(max(0, at_high[name] - slope * units(high)), slope)

    read, product, reduce = _matrix_lines(degree)
    return Costs(
        encrypt=line("encrypt"),
        unpack=line("unpack"),
        key_switch=line("key_switch", costs.transforms),
        plain_product=line("plain_product", lambda level: 2 * level),
        product=line("product"),
        rescale=line("rescale"),
        reply=line("reply"),
        long_reply=line("long_reply"),
        matrix_read=read,
        matrix_product=product,
        matrix_reduce=reduce,
    )


def _operations(degree: int, level: int) -> dict[str, tuple[Operation, int]]:
    """Each piece of work, and how many times it does its operation."""
    plan = _dense_plan(degree, level, 1, 1)
    plan = replace(plan, contract=replace(plan.contract, lanes=1, rotations=(1,)))
    key = SecretKey.generate(plan)
    contract = plan.contract
    primes = contract.parameters.primes
    body = wire.parse(wire.MessageKind.REQUEST, contract, key.encrypt([[0.5]])).body
    rns = Rns(contract.parameters)
    keys = _evaluation_keys(key, rns)

    def unpack() -> Ciphertext:
        residues = rns.empty(2, level)
        wire.unpack_fresh(body, 0, primes, residues)
        return Ciphertext(residues)

    x = unpack()
    extended = rns.extended(x, level)
    terms = _WEIGHT_BYTES // (8 * degree * level)
    weights = np.ones((level, degree // kernels.BLOCK, terms, kernels.BLOCK), np.uint64)

    def plain_products() -> None:
        sums = np.zeros((1, 2, level, degree), np.uint64)
        factors = np.zeros(terms, np.int64)
        runs = np.array([[0, 0, terms]])
        for row, prime in enumerate(rns.primes(level)):
            table = x.residues[None]
            kernels.add_weighted(prime.number, sums, row, table, row, weights[row], factors, runs)

    def reply(kept: int) -> None:
        for part in rns.coefficients(x):
            limbs = modulus_switching.to_limbs(
                modulus_switching.from_residues(part, primes, kept), kept
            )
            for limb, width in zip(limbs, modulus_switching.limb_widths(kept), strict=True):
                bits.pack(limb, width)

    return {
        "encrypt": (lambda: key.encrypt([[0.5]]), 1),
        "unpack": (unpack, 1),
        "key_switch": (lambda: keys.rotated(extended, 1), 1),
        "plain_product": (plain_products, terms),
        "product": (lambda: rns.product(x, x, level), 1),
        "rescale": (lambda: rns.rescaled(x, drops=1), 1),
        "reply": (functools.partial(reply, 32), 2),
        "long_reply": (functools.partial(reply, 64), 2),
    }


def _evaluation_keys(key: SecretKey, rns: Rns) -> EvaluationKeys:
    keys = EvaluationKeys(rns, key.contract)
    keys.load(wire.parse(wire.MessageKind.KEYS, key.contract, key.evaluation_keys()))
    return keys


def _matrix_lines(degree: int) -> list[LinearCost]:
    """Return a matrix layer's costs for each input, weight and output.

    Its time is linear in those three, so timing three shapes is enough to solve for them.
    """

    def layer(inputs: int, outputs: int) -> tuple[Operation, int]:
        program = Program(_dense_plan(degree, 1, inputs, outputs))
        keys = EvaluationKeys(program.rns, program.plan.contract)
        values = {0: [Ciphertext(np.ones((2, 1, degree), np.uint64)) for _ in range(inputs)]}
        return lambda: program.evaluator(0).layers[1](Evaluation(keys, values)), 2

    spent = _time({str(shape): layer(*shape) for shape in _MATRIX_SHAPES})
    sizes = [(inputs, inputs * outputs, outputs) for inputs, outputs in _MATRIX_SHAPES]
    rates = np.linalg.solve(np.array(sizes), [*spent.values()])
    return [LinearCost(0, max(rate, 1e-6)) for rate in rates.tolist()]


def _dense_plan(degree: int, level: int, inputs: int, outputs: int) -> Plan:
    """One linear layer, with a ciphertext for each value."""
    first, last = Layout.dense((inputs,)), Layout.dense((outputs,))
    layer = circuit.Affine(
        name="",
        layout=last,
        terms={0: csr_array(np.ones((outputs, inputs)))},
        bias=np.ones(outputs),
    )
    nodes = circuit.Input("", first), layer
    needs = precision.NoiseBudget(
        tolerance=[1, 1], weight_tolerance=[1, 1], magnitude=[1, 1], output_bound=inputs + 1
    )
    problem = Problem(
        circuit=nodes,
        needs=needs,
        input_shape=(inputs,),
        output_shape=(outputs,),
        domain=Domain.box(-np.ones(inputs), np.ones(inputs)),
        batch=1,
        step=1,
        security=128,
        headroom_bits=0,
    )
    primes: list[int] = []
    while len(primes) <= level:
        primes.append(next_prime(degree, _PRIME_BITS, primes))
    request, reply = InputPacking(first, 1, 1), OutputPacking(last, 1, 1)
    packed = Router(nodes).pack(KeySet(frozenset(), 1), request, reply, problem.key_price)
    chain = Chain(degree=degree, drops={1: primes[1:]}, special=primes[0], scales=[2**8, 2**16])
    made = design.assemble(problem, packed, chain)
    return Plan(
        contract=made.contract,
        stages=made.stages,
        circuit=circuit.to_bytes(nodes),
        max_error=1,
        output_bound=needs.output_bound,
    )


def _time(operations: Mapping[str, tuple[Operation, int]]) -> dict[str, float]:
    """Return each operation's median milliseconds.

    The operations take turns, so that a busy moment spoils no one of them.
    """
    spent: dict[str, list[float]] = {name: [] for name in operations}
    for _, (name, (work, count)) in itertools.product(range(_ROUNDS), operations.items()):
        began = time.process_time()
        work()
        spent[name].append((time.process_time() - began) / count)
    return {name: 1e3 * statistics.median(times) for name, times in spent.items()}
