"""Timing each CKKS operation at two levels, to fit its line. `profile.measure` runs this."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from scipy.sparse import csr_array
from tenseal import sealapi as seal

from hushfleet.ckks import circuit, wire
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.compiler.planning import costs, design, planner, precision
from hushfleet.ckks.compiler.planning.chain import Chain
from hushfleet.ckks.compiler.planning.costs import Costs, LinearCost
from hushfleet.ckks.compiler.planning.problem import Problem
from hushfleet.ckks.layout import InputPacking, Layout, OutputPacking
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.ring import bits, modulus_switching
from hushfleet.ckks.ring.parameters import next_prime
from hushfleet.ckks.ring.seal import Ciphertext, Ring
from hushfleet.ckks.runtime.layers import Evaluation
from hushfleet.ckks.runtime.runner import Program

_LEVELS = {4096: (2, 4), 8192: (2, 5), 16384: (2, 7), 32768: (3, 7)}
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
    key = SecretKey.generate(plan)
    primes = plan.contract.parameters.primes
    body = wire.parse(wire.MessageKind.REQUEST, plan.contract, key.encrypt([[0.5]])).body
    ring = Ring(degree, primes)
    rotation_keys = seal.GaloisKeys()
    evaluator = ring.evaluator
    element = ring.galois_element(1)
    seal.KeyGenerator(ring.context).create_galois_keys([element], rotation_keys)

    def unpack() -> Ciphertext:
        ciphertext = ring.blank(2, level)
        wire.unpack_fresh(body, 0, primes, ring.view(ciphertext))
        return ciphertext

    x = unpack()
    total = unpack()
    one = ring.encode(np.linspace(0, 1, degree // 2), 2**20, level)
    weights = [seal.Plaintext(one) for _ in range(_WEIGHT_BYTES // (8 * degree * level))]
    streamed = itertools.cycle(weights)
    batch = len(weights) // _ROUNDS

    def plain_products() -> None:
        for plaintext in itertools.islice(streamed, batch):
            term = seal.Ciphertext()
            evaluator.multiply_plain(x, plaintext, term)
            evaluator.add_inplace(total, term)

    def reply(kept: int) -> None:
        coefficients = seal.Ciphertext()
        evaluator.transform_from_ntt(x, coefficients)
        for part in ring.view(coefficients):
            limbs = modulus_switching.to_limbs(
                modulus_switching.from_residues(part, primes, kept), kept
            )
            for limb, width in zip(limbs, modulus_switching.limb_widths(kept), strict=True):
                bits.pack(limb, width)

    return {
        "encrypt": (lambda: key.encrypt([[0.5]]), 1),
        "unpack": (unpack, 1),
        "key_switch": (
            lambda: evaluator.apply_galois(x, element, rotation_keys, seal.Ciphertext()),
            1,
        ),
        "plain_product": (plain_products, batch),
        "product": (lambda: evaluator.square(x, seal.Ciphertext()), 1),
        "rescale": (lambda: evaluator.rescale_to_next(x, seal.Ciphertext()), 1),
        "reply": (functools.partial(reply, 32), 2),
        "long_reply": (functools.partial(reply, 64), 2),
    }


def _matrix_lines(degree: int) -> list[LinearCost]:
    """Return a matrix layer's costs for each input, weight and output.

    Its time is linear in those three, so timing three shapes is enough to solve for them.
    """

    def layer(inputs: int, outputs: int) -> tuple[Operation, int]:
        program = Program(_dense_plan(degree, 1, inputs, outputs))
        values = {0: [program.ring.zero(1, 0) for _ in range(inputs)]}
        return lambda: program.layers[1](Evaluation(values, lambda same, _: same)), 2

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
        input_range=(-1, 1),
        batch=1,
        step=1,
        security=128,
        headroom_bits=0,
    )
    primes: list[int] = []
    while len(primes) < level:
        primes.append(next_prime(degree, _PRIME_BITS, primes))
    packed = planner.PackingSearch(nodes).pack(
        1, InputPacking(first, 1, 1), OutputPacking(last, 1, 1)
    )
    made = design.assemble(
        problem, packed, Chain(degree=degree, drops={1: primes}, special=None, scales=[2**8, 2**16])
    )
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
