"""From a packing and a few choices of modulus, to every prime, scale and cost."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hushfleet.ckks import costs, noise, packing, torus, wire
from hushfleet.ckks.circuit import Affine, Circuit, Product, sources
from hushfleet.ckks.costs import Costs
from hushfleet.ckks.layers import digit_bits
from hushfleet.ckks.layout import Spread
from hushfleet.ckks.packing import Work
from hushfleet.ckks.parameters import (
    MAX_MODULUS_BITS,
    MIN_PRIME_BITS,
    Parameters,
    next_prime,
)
from hushfleet.ckks.plan import REPLY_ROOM, Contract, Reply, Request, Route, Stage
from hushfleet.ckks.precision import Needs

MAX_MEMORY_BYTES = 4 * 2**30
# A reply's spare slots have weights of zero, but rounded: they hold a trace of the hidden values.
# It is kept this many times below the reply's own noise.
DROWNING = 8


@dataclass(frozen=True)
class Problem:
    circuit: Circuit
    needs: Needs
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_range: tuple[float, float]
    batch: int
    step: float
    security: int
    headroom_bits: float
    costs: Mapping[int, Costs] = field(default_factory=lambda: costs.NOMINAL)  # by degree


@dataclass(frozen=True)
class Packing:
    """The choices that fix every rotation."""

    positions: int
    request: Spread
    routes: dict[int, tuple[Route, Work]]  # for each affine node

    @functools.cached_property
    def key_steps(self) -> list[int]:
        return sorted(set().union(*(packing.key_steps(r) for r, _ in self.routes.values())))

    def least_cost(self, problem: Problem, degree: int) -> float:
        """A floor under the cost of any design: the fewest primes that its depth could leave."""
        depths, cost = depths_of(problem.circuit), problem.costs[degree]
        levels = {index: max(1, depths[-1] - depths[index]) for index in self.routes}
        ms = sum(
            work.rotations * cost.key_switch(costs.transforms(levels[index]))
            + work.products * cost.plain_product(2 * levels[index]) * (self.positions > 1)
            for index, (_, work) in self.routes.items()
        )
        request = self.request.ciphertexts(self.positions) * depths[-1]
        reply = self.routes[len(depths) - 1][0].sheets.ciphertexts
        traffic = (request + reply) * degree * MIN_PRIME_BITS / 8
        groups = -(-problem.batch * self.positions // (degree // 2))
        return groups * (ms + costs.MS_PER_BYTE * traffic)


@dataclass(frozen=True)
class Moduli:
    """The choices that fix every prime and scale."""

    degree: int
    prime_bits: int  # the most for one prime
    special_bits: int
    # From depth 1: the bits that rescaling leaves in the scale, which its primes then do without.
    # Infinity skips the rescaling, which can save a prime. Past the end of these, it leaves none.
    trims: tuple[float, ...] = ()


@dataclass(frozen=True)
class Chain:
    """The primes and scales that the choices lead to."""

    degree: int
    drops: dict[int, list[int]]  # primes, by the depth that drops them. The deepest never are.
    special: int | None
    scales: list[float]  # for each node

    @property
    def modulus_bits(self) -> float:
        return math.log2(math.prod(map(math.prod, self.drops.values())) * (self.special or 1))


@dataclass(frozen=True)
class Design:
    contract: Contract
    stages: tuple[Stage, ...]
    memory_bytes: int  # of weights, keys and ciphertexts, while a request runs

    @functools.cached_property
    def cost(self) -> float:
        contract, batch = self.contract, self.contract.batch
        traffic = wire.request_size(contract, batch) + wire.reply_size(contract, batch)
        return (
            sum(stage.estimated_ms for stage in self.stages)
            + costs.MS_PER_BYTE * traffic
            + costs.MS_PER_KEY_BYTE * wire.keys_size(contract)
        )


class Infeasible(Exception):
    """These choices run out of modulus at a node, or out of memory."""

    def __init__(self, node: int | None) -> None:
        self.node = node


def design(problem: Problem, packed: Packing, moduli: Moduli) -> Design:
    """Work out the primes, scales and costs that follow from the choices."""
    limit_bits = MAX_MODULUS_BITS[problem.security][moduli.degree]
    return assemble(problem, packed, chain_for(problem, packed, moduli, limit_bits))


def chain_for(problem: Problem, packed: Packing, moduli: Moduli, limit_bits: int) -> Chain:
    """The limit only says when to give up. `assemble` is what refuses an insecure chain."""
    circuit, last = problem.circuit, len(problem.circuit) - 1
    parts, depths = parts_of(circuit, packed), depths_of(circuit)
    keyed = needs_relinearizing(circuit, parts) or bool(packed.key_steps)
    primes = _Primes(moduli, keyed, limit_bits)
    scales = _scales(problem, packed, moduli, parts, depths, primes)
    capacity = required_capacity(circuit, problem.needs.output_bound)
    room = REPLY_ROOM * capacity * 2**problem.headroom_bits
    primes.take(depths[last], math.log2(scales[last] * room), last)
    return Chain(moduli.degree, primes.drops, primes.special, scales)


def assemble(problem: Problem, packed: Packing, chain: Chain) -> Design:
    """The contract, and each node's level and cost, once the primes and scales are settled."""
    circuit, degree, scales, needs = problem.circuit, chain.degree, chain.scales, problem.needs
    parts, depths, last = parts_of(circuit, packed), depths_of(circuit), len(circuit) - 1
    primes = tuple(q for depth in sorted(chain.drops, reverse=True) for q in chain.drops[depth])
    base = math.prod(chain.drops[depths[last]])

    lanes, sheets = degree // 2 // packed.positions, packed.routes[last][0].sheets
    steps = base / scales[last] / needs.tolerance[last] * parts[last] ** 0.5
    roundings = (noise.rounding(degree, part, sheets.block * lanes) for part in range(parts[last]))
    bits = tuple(min(math.ceil(math.log2(steps * r)), base.bit_length() - 1) for r in roundings)
    level = len(chain.drops[depths[last]])
    contract = Contract(
        Parameters(degree, primes, chain.special, problem.security),
        problem.batch,
        lanes,
        Request(problem.input_shape, *problem.input_range, packed.request, scales[0]),
        Reply(problem.output_shape, sheets, scales[last], level, bits, problem.step),
        tuple(step * lanes for step in packed.key_steps),
        needs_relinearizing(circuit, parts),
    )

    keys = len(contract.rotations) + contract.relinearizes
    stages, memory = [], 8 * degree * keys * 2 * len(primes) * (len(primes) + 1)
    for index, node in enumerate(circuit):
        left = sum(len(qs) for depth, qs in chain.drops.items() if depth > depths[index])
        drops = len(chain.drops.get(depths[index], ())) if isinstance(node, Affine) else 0
        level, drops = (drops, 0) if index == last else (left + drops, drops)
        ms, polynomials = _expense(problem, index, packed, contract, level, drops, parts, scales)
        memory += 8 * degree * level * polynomials
        route = packed.routes[index][0] if isinstance(node, Affine) else None
        precision = -math.log2(max(needs.tolerance[index], needs.weight_tolerance[index]))
        ms *= wire.groups(contract, problem.batch)
        stages.append(
            Stage(
                node.name,
                level,
                drops,
                scales[index],
                parts[index],
                route,
                precision,
                needs.magnitude[index],
                ms,
            )
        )
    if memory > MAX_MEMORY_BYTES:
        raise Infeasible(None)
    return Design(contract, tuple(stages), memory)


def required_capacity(circuit: Circuit, output_bound: float) -> float:
    """SEAL encodes the last bias only if the modulus is eight times as large."""
    last = circuit[-1]
    assert isinstance(last, Affine)
    return max(output_bound, 8 / REPLY_ROOM * float(abs(last.bias).max()))


class _Primes:
    """The primes taken so far, by the depth that drops them."""

    def __init__(self, moduli: Moduli, keyed: bool, limit_bits: int) -> None:
        self.moduli, self.limit_bits = moduli, limit_bits
        self.special = next_prime(moduli.degree, moduli.special_bits, ()) if keyed else None
        self.taken = [self.special] if self.special else []
        self.drops: dict[int, list[int]] = {}

    def take(self, depth: int, bits: float, node: int) -> int:
        """Take primes whose product is at least 2^bits, and return it."""
        self.check(bits, node)
        primes = self.drops[depth] = []
        while bits > 0 or not primes:
            count = max(1, math.ceil(bits / self.moduli.prime_bits))
            size = max(MIN_PRIME_BITS, math.ceil(bits / count))
            primes.append(next_prime(self.moduli.degree, size, self.taken))
            if count == 1 and primes[-1] < 2**bits and size < self.moduli.prime_bits:
                primes[-1] = next_prime(self.moduli.degree, size + 1, self.taken)
            self.taken.append(primes[-1])
            bits -= math.log2(primes[-1])
        self.check(0, node)
        return math.prod(primes)

    def check(self, more_bits: float, node: int) -> None:
        if not math.log2(math.prod(self.taken)) + more_bits < self.limit_bits:
            raise Infeasible(node)


def depths_of(circuit: Circuit) -> list[int]:
    """The most affine nodes on any path to each node. Nodes of one depth share their primes."""
    depths: list[int] = []
    for node in circuit:
        depths.append(max((depths[s] for s in sources(node)), default=0) + isinstance(node, Affine))
    return depths


def parts_of(circuit: Circuit, packed: Packing) -> list[int]:
    """A product has three parts. It keeps them if it goes straight into an unrotated reply."""
    route, _ = packed.routes[len(circuit) - 1]
    read_earlier = {s for node in circuit[:-1] for s in sources(node)}
    parts = [
        3
        if isinstance(node, Product) and i not in read_earlier and not packing.key_steps(route)
        else 2
        for i, node in enumerate(circuit)
    ]
    return [*parts[:-1], max(parts)]


def needs_relinearizing(circuit: Circuit, parts: list[int]) -> bool:
    return any(isinstance(node, Product) and parts[i] == 2 for i, node in enumerate(circuit))


def _scales(
    problem: Problem,
    packed: Packing,
    moduli: Moduli,
    parts: list[int],
    depths: list[int],
    primes: _Primes,
) -> list[float]:
    """Give each node the least scale that keeps its noise within tolerance, depth by depth."""
    circuit, needs, degree = problem.circuit, problem.needs, moduli.degree
    lanes, last = degree // 2 // packed.positions, len(circuit) - 1
    switch = noise.key_switch(degree, moduli.prime_bits, moduli.special_bits)

    # The scale that each node needs for the key switches that are applied to it.
    switches = [int(isinstance(n, Product) and parts[i] == 2) for i, n in enumerate(circuit)]
    for route, _ in packed.routes.values():
        for source, babies in route.babies.items():
            switches[source] = max(switches[source], len(babies) - 1)
    floor = [switch * n**0.5 / t for n, t in zip(switches, needs.tolerance, strict=True)]
    for index, node in reversed(list(enumerate(circuit))):
        if isinstance(node, Product):
            for factor in sources(node):
                floor[factor] = max(floor[factor], floor[index] ** 0.5)

    def before_rescale(index: int) -> float:
        route, work = packed.routes[index]
        blocks = route.span // route.sheets.block
        rounding = noise.encoding(route.span * lanes if packed.positions > 1 else 1)
        weights = max(
            scales[s] * max(1, rounding * needs.magnitude[s] * (max(count, 1) * blocks) ** 0.5)
            for s, count in work.diagonals.items()
        )
        tolerance = needs.weight_tolerance[index]
        if index == last and route.sheets.has_spare_places and packed.positions > 1:
            weights *= max(1, DROWNING * tolerance / needs.tolerance[index])
        rotations = switch * (blocks * (len(route.giants) - 1 + bool(route.folds))) ** 0.5
        needed = math.hypot(weights, rotations) / tolerance
        return max(needed / (blocks if index == last else 1), 2.0**MIN_PRIME_BITS)

    scales = [1.0] * len(circuit)
    scales[0] = math.hypot(noise.fresh(degree) / needs.tolerance[0], floor[0])
    rescaling = noise.rounding(degree, 1, degree // 2)
    for depth in range(depths[last] + 1):
        here = [index for index in range(1, len(circuit)) if depths[index] == depth]
        before = {index: before_rescale(index) for index in here if index in packed.routes}
        after = {index: max(floor[index], rescaling / needs.tolerance[index]) for index in before}
        excess = max((before[index] / after[index] for index in before), default=1)
        excess /= 2 ** (moduli.trims[depth - 1] if 0 < depth <= len(moduli.trims) else 0)
        divisor = 1
        if 0 < depth < depths[last] and excess > 2 ** (MIN_PRIME_BITS - 4):
            divisor = primes.take(depth, math.log2(excess) - 1, here[0])
        for index in here:
            node = circuit[index]
            if isinstance(node, Product):
                scales[index] = scales[node.left] * scales[node.right]
            else:
                least = after[index] if divisor > 1 else floor[index]
                scales[index] = max(before[index] / divisor, least)
            primes.check(math.log2(scales[index]), index)
    return scales


def _expense(
    problem: Problem,
    index: int,
    packed: Packing,
    contract: Contract,
    level: int,
    drops: int,
    parts: list[int],
    scales: list[float],
) -> tuple[float, int]:
    """A node's time for one group of lanes, and the polynomials that it keeps in memory."""
    node, primes = problem.circuit[index], contract.parameters.primes
    cost = problem.costs[contract.parameters.degree]
    key_switch = cost.key_switch(costs.transforms(level))
    count = -(-node.layout.extent // packed.positions)
    if isinstance(node, Product):
        return count * (cost.product(level) + key_switch * (parts[index] == 2)), 3 * count
    if not isinstance(node, Affine):
        count = packed.request.ciphertexts(packed.positions)
        return count * cost.unpack(level), 2 * count

    route, work = packed.routes[index]
    count, plaintexts = route.sheets.ciphertexts, 0
    if packed.positions > 1:
        ms = work.products * cost.plain_product(level * parts[index])
        plaintexts = work.products
    else:
        inputs = sum(matrix.shape[1] for matrix in node.terms.values())
        if digit_bits(max(primes[:level]).bit_length(), inputs) < 4:
            raise Infeasible(0)
        scale = scales[index] * math.prod(primes[level - drops : level])
        weight_bits = math.log2(scale / min(scales[s] for s in node.terms)) - 4
        sizes = (q.bit_length() for q in primes[:level])
        digits = sum(max(1, math.ceil(min(weight_bits, b) / digit_bits(b, inputs))) for b in sizes)
        each = cost.matrix_product(inputs * count) + cost.matrix_reduce(count)
        ms = parts[index] * (level * cost.matrix_read(inputs) + digits * each)
    ms += work.rotations * key_switch
    ms += count * sum(cost.rescale(level - dropped) for dropped in range(drops))
    if index == len(problem.circuit) - 1:
        long = (bits > torus.WORD_BITS for bits in contract.reply.bits)
        ms += count * sum((cost.long_reply if part else cost.reply)(level) for part in long)
    return ms, plaintexts + count * (1 + parts[index] * len(route.giants))
