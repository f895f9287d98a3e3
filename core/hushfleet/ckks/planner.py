"""Searching the free choices for the cheapest design."""

import functools
import itertools
from collections.abc import Iterator

from hushfleet.ckks import packing
from hushfleet.ckks.circuit import Affine, Circuit, sources
from hushfleet.ckks.design import (
    MAX_MEMORY_BYTES,
    Design,
    Infeasible,
    Moduli,
    Packing,
    Problem,
    design,
    needs_relinearizing,
    parts_of,
)
from hushfleet.ckks.layout import Sheets, Spread, ceil_power
from hushfleet.ckks.parameters import (
    MAX_MODULUS_BITS,
    MAX_PRIME_BITS,
    MIN_PRIME_BITS,
)
from hushfleet.errors import CompileError


def best_design(problem: Problem) -> Design:
    """Branch and bound: try packings from the most promising, while one could still win."""
    best: Design | None = None
    failures: set[int | None] = set()
    for degree, limit in MAX_MODULUS_BITS[problem.security].items():
        # A larger ring at least doubles the cost of each operation, so look only one size further.
        settled = best is not None
        options = sorted(packings(problem, degree), key=lambda p: p.least_cost(problem, degree))
        for packed in options:
            if best and packed.least_cost(problem, degree) > best.cost:
                break
            for moduli in _moduli(problem, packed, degree, limit):
                try:
                    found = design(problem, packed, moduli)
                except Infeasible as failure:
                    failures.add(failure.node)
                else:
                    best = found if not best or found.cost < best.cost else best
        if settled:
            break
    if best:
        return best
    if None in failures:
        raise CompileError(
            f"the model needs more than {MAX_MEMORY_BYTES >> 30} GiB to run on ciphertext",
            "Make its layers narrower, or its input shorter.",
        )
    layer = problem.circuit[max(node or 0 for node in failures)].name
    raise CompileError(
        f"the model is too deep for {problem.security}-bit security: the modulus runs out at "
        f"layer {layer!r}",
        "Move layers to the device, use fewer activations, raise max_error or narrow input_range.",
    )


def packings(problem: Problem, degree: int) -> Iterator[Packing]:
    circuit = problem.circuit
    route = functools.cache(functools.partial(packing.route, circuit))
    for positions, request, last in _arrangements(problem, degree):
        plain = Spread(request.layout, 1, 1)
        routes = {
            index: route(
                index, request if 0 in sources(circuit[index]) else plain, sheets, positions
            )
            for index, sheets in _sheets(circuit, positions, last).items()
        }
        yield Packing(positions, request, routes)


def _arrangements(problem: Problem, degree: int) -> Iterator[tuple[int, Spread, Sheets]]:
    """The lanes, the repetition in a request, and the sheets of a reply that are worth trying."""
    circuit, slots = problem.circuit, degree // 2
    first, last = circuit[0].layout, circuit[-1]
    readers = [node for node in circuit if 0 in sources(node)]
    lanes = min(ceil_power(problem.batch), slots)
    for positions in sorted({min(slots, slots // lanes << k) for k in range(3)} | {1}):
        requests = [Spread(first, 1, 1)]
        if len(readers) == 1 and isinstance(readers[0], Affine) and readers[0] is not last:
            block = min(readers[0].layout.width, positions)
            fills_one = max(1, first.width * block // positions)
            runs = {max(1, fills_one >> k) for k in range(4)} | {1}
            requests += [Spread(first, run, block) for run in runs if run < min(block, first.width)]
        span = min(positions, max(circuit[s].layout.width for s in sources(last)))
        stack = positions // span
        fullest = min(span, max(1, last.layout.width // stack))
        for request, block in itertools.product(requests, {fullest, max(1, fullest // 4), 1}):
            sheets = Sheets(last.layout, block, stack)
            if positions == 1 or max(request.ciphertexts(positions), sheets.ciphertexts) <= 64 * (
                -(-max(first.width, last.layout.width) // positions)
            ):
                yield positions, request, sheets


def _sheets(circuit: Circuit, positions: int, last: Sheets) -> dict[int, Sheets]:
    return {
        index: Sheets(node.layout, min(node.layout.width, positions), 1)
        for index, node in enumerate(circuit)
        if isinstance(node, Affine)
    } | {len(circuit) - 1: last}


def _moduli(problem: Problem, packed: Packing, degree: int, limit: int) -> Iterator[Moduli]:
    keyed = packed.key_steps or needs_relinearizing(
        problem.circuit, parts_of(problem.circuit, packed)
    )
    specials = range(min(MAX_PRIME_BITS, limit // 2), MIN_PRIME_BITS, -6)[: None if keyed else 1]
    for prime, special, first in itertools.product((60, 50, 42, 35, 28), specials, (1, 2, 3)):
        yield Moduli(degree, prime, special, first)
