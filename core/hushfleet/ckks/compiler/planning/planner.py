"""Searching the free choices for the cheapest design."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from hushfleet.ckks import packing
from hushfleet.ckks.circuit import Affine, Circuit, depths_of, sources
from hushfleet.ckks.compiler.planning.chain import Moduli
from hushfleet.ckks.compiler.planning.design import MAX_MEMORY_BYTES, Design, design, least_cost
from hushfleet.ckks.compiler.planning.problem import Infeasible, Problem
from hushfleet.ckks.layout import InputPacking, OutputPacking, ceil_power
from hushfleet.ckks.packing import CircuitPacking, Work
from hushfleet.ckks.plan import BsgsPlan
from hushfleet.ckks.ring.parameters import MAX_MODULUS_BITS, MAX_PRIME_BITS, MIN_PRIME_BITS
from hushfleet.support.errors import CompileError

T = TypeVar("T")


class PackingSearch:
    """Makes one circuit's packings. It caches BSGS plans, which are slow to find and shared."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit
        self._depths = depths_of(circuit)
        self._bsgs_options = functools.cache(functools.partial(packing.bsgs_options, circuit))
        self.pack = functools.lru_cache(4096)(self._pack)

    def _pack(
        self,
        positions: int,
        request: InputPacking,
        reply: OutputPacking,
        splits: tuple[float, ...] = (),
    ) -> CircuitPacking:
        """Choose each affine node's BSGS plan, given the packings of request and reply.

        splits: for each node, doublings of the stride that takes the fewest rotations.
        """
        circuit, depths = self._circuit, self._depths
        bsgs_plans: dict[int, tuple[BsgsPlan, Work]] = {}
        for index, node in enumerate(circuit):
            if isinstance(node, Affine):
                input_packing = request if 0 in node.terms else InputPacking(request.layout, 1, 1)
                plain = OutputPacking(node.layout, min(node.layout.width, positions), 1)
                output_packing = reply if node is circuit[-1] else plain
                options = self._bsgs_options(index, input_packing, output_packing, positions)
                # A deeper node's baby steps have too few primes to serve this one.
                earlier = [
                    bsgs for i, (bsgs, _) in bsgs_plans.items() if depths[i] <= depths[index]
                ]
                made = {s: {b for r in earlier for b in r.babies.get(s, ())} for s in node.terms}
                left = [work.rotations - work.spared(bsgs, made) for bsgs, work in options]
                wanted = left.index(min(left)) + (splits[index] if splits else 0)
                chosen = int(min(max(wanted, 0), len(options) - 1))
                bsgs, work = options[chosen]
                bsgs_plans[index] = bsgs, replace(work, rotations=left[chosen])
        return CircuitPacking(circuit, positions, request, bsgs_plans)


def best_design(problem: Problem, packer: PackingSearch) -> tuple[Design, Moduli]:
    """Return the cheapest design and its moduli, or raise a CompileError that says why none fits.

    It is a branch and bound: packings are tried from the most promising, while one could still win.
    """
    best: tuple[Design, Moduli] | None = None
    failures: set[int | None] = set()
    for degree, limit in MAX_MODULUS_BITS[problem.security].items():
        # A larger ring at least doubles the cost of each operation, so look only one size further.
        settled = best is not None
        options = packings(problem, packer, degree)
        for packed in sorted(options, key=lambda p: least_cost(problem, p, degree)):
            if best and least_cost(problem, packed, degree) > best[0].cost:
                break
            for moduli in _moduli(packed, degree, limit):
                try:
                    found = design(problem, packed, moduli)
                except Infeasible as failure:
                    failures.add(failure.node)
                else:
                    if not best or found.cost < best[0].cost:
                        best = found, moduli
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


def packings(problem: Problem, packer: PackingSearch, degree: int) -> Iterator[CircuitPacking]:
    """Yield the packings that most often win. The tuner tries the rest."""
    for positions in _some(position_options(problem, degree), 0, 1, 2):
        requests = _some(request_options(problem.circuit, positions), 0, 1, 2, 3, 4)
        replies = _some(reply_options(problem.circuit, positions), 0, 2)
        for request, reply in itertools.product(requests, replies):
            if is_compact(positions, request, reply):
                yield packer.pack(positions, request, reply)


def position_options(problem: Problem, degree: int) -> list[int]:
    """Return the choices of how many values of a row one ciphertext holds.

    They run from a lane for every row, through several groups of fewer lanes, to one value in each
    ciphertext.
    """
    slots = degree // 2
    fewest = slots // min(ceil_power(problem.batch), slots)
    return [*dict.fromkeys([*(min(slots, fewest << k) for k in range(5)), 1])]


def request_options(circuit: Circuit, positions: int) -> list[InputPacking]:
    """Return the packings of a request, from no repetition to more and more of it."""
    first = circuit[0].layout
    readers = [node for node in circuit if 0 in sources(node)]
    options = [InputPacking(first, 1, 1)]
    if len(readers) == 1 and isinstance(readers[0], Affine) and readers[0] is not circuit[-1]:
        block = min(readers[0].layout.width, positions)
        runs = _halvings(first.width * block // positions)
        options += [
            InputPacking(first, run, block) for run in runs if run < min(block, first.width)
        ]
    return options


def reply_options(circuit: Circuit, positions: int) -> list[OutputPacking]:
    """Return the packings of a reply, from the fewest ciphertexts to the fewest rotations."""
    last = circuit[-1]
    span = min(positions, max(circuit[s].layout.width for s in sources(last)))
    stack = positions // span
    blocks = _halvings(min(span, last.layout.width // stack))
    return [OutputPacking(last.layout, block, stack) for block in blocks]


def is_compact(positions: int, request: InputPacking, reply: OutputPacking) -> bool:
    """Whether the messages are within reason, for the values that they carry."""
    needed = -(-max(request.layout.width, reply.layout.width) // positions)
    return positions == 1 or max(request.ciphertexts(positions), reply.ciphertexts) <= 64 * needed


def _halvings(power: int) -> list[int]:
    return [power >> k for k in range(power.bit_length())] or [1]


def _some(options: list[T], *indices: int) -> list[T]:
    """The options at these indices, and the last."""
    return [option for k, option in enumerate(options) if k in indices or option is options[-1]]


def _moduli(packed: CircuitPacking, degree: int, limit: int) -> Iterator[Moduli]:
    """Yield the sizes of primes to try, each with up to two early rescalings skipped."""
    specials = range(min(MAX_PRIME_BITS, limit // 2), MIN_PRIME_BITS, -6)
    if not packed.needs_keys:  # it has no special prime, so one size will do
        specials = specials[:1]
    for prime, special, skipped in itertools.product((60, 50, 42, 35, 28), specials, (0, 1, 2)):
        yield Moduli(
            degree=degree, prime_bits=prime, special_bits=special, trims=(math.inf,) * skipped
        )
