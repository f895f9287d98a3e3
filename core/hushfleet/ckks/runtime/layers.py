"""Affine nodes on ciphertext, with their weights prepared once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi as seal

from hushfleet.ckks import packing
from hushfleet.ckks.circuit import Affine, Circuit
from hushfleet.ckks.plan import Plan, Stage
from hushfleet.ckks.ring.seal import Ciphertext, Plaintext, Ring, slot_roots
from hushfleet.support.arrays import Floats, Ints

# A float64 holds integers exactly below 2^53, and reducing one needs a bit to spare.
EXACT_BITS = 52
_CACHED_ROWS = 4  # reduced at a time, so that their several passes stay in the cache


@dataclass
class Evaluation:
    """One group of lanes, on its way through a circuit."""

    values: dict[int, list[Ciphertext]]  # by node
    rotate: Callable[[Ciphertext, int], Ciphertext]  # by some positions
    # Baby steps that a later layer takes too, by source, its ciphertext and step.
    shared: dict[tuple[int, int, int], Ciphertext] = field(default_factory=dict)


class AffineLayer:
    """What the two ways of multiplying share: scales, the bias and rescaling."""

    def __init__(self, ring: Ring, plan: Plan, node: Affine, stage: Stage) -> None:
        if stage.bsgs is None:
            raise ValueError(f"layer {stage.name!r} has no BSGS plan")
        self.ring = ring
        self.stage = stage
        self.bsgs = stage.bsgs
        self.lanes = plan.contract.lanes
        self.positions = plan.contract.positions
        self._roots = slot_roots(ring.degree)

        output_packing = self.bsgs.output_packing
        scale = stage.scale * math.prod(ring.primes[stage.level - stage.drops : stage.level])
        # Partial sums that are not folded come back as their mean, so they need a larger scale.
        unfolded = self.bsgs.span // output_packing.block >> len(self.bsgs.folds)
        self.weight_scales = {s: scale * unfolded / plan.stages[s].scale for s in node.terms}

        target, place = np.divmod(
            output_packing.layout.places, output_packing.block * output_packing.stack
        )
        self.biases = []
        for k in _split_by(target, output_packing.ciphertexts):
            block_index, at = np.divmod(place[k], output_packing.block)
            slots = self.slots(node.bias[k], block_index, at, period=output_packing.block)
            self.biases.append(ring.encode(slots, scale, stage.level))

    def __call__(self, evaluation: Evaluation) -> list[Ciphertext]:
        sums = self.multiply(evaluation)
        stage = self.stage
        outputs = [
            sums[target] if target in sums else self.ring.zero(stage.level, stage.drops)
            for target in range(len(self.biases))
        ]
        for output, bias in zip(outputs, self.biases, strict=True):
            self.ring.evaluator.add_plain_inplace(output, bias)
            for _ in range(stage.drops):
                self.ring.evaluator.rescale_to_next_inplace(output)
                output.scale = 1.0
        return outputs

    def multiply(self, evaluation: Evaluation) -> dict[int, Ciphertext]:
        """The output ciphertexts that have any weight, by their index."""
        raise NotImplementedError

    def slots(self, values: Floats, block_index: Ints, at: Ints, period: int) -> NDArray[Any]:
        """Put values at their positions, in every lane and period, times X^block_index."""
        degree = self.ring.degree
        slots: NDArray[Any] = np.zeros(degree // 2)
        for k in np.unique(block_index).tolist():
            vector = np.zeros(period)
            vector[at[block_index == k]] = values[block_index == k]
            tiled = np.tile(vector.repeat(self.lanes), self.positions // period)
            slots = slots + tiled * (np.exp(1j * np.pi * k / degree * self._roots) if k else 1)
        return slots


class DiagonalLayer(AffineLayer):
    """For ciphertexts that hold many values of a sample. See `packing`."""

    def __init__(self, ring: Ring, plan: Plan, circuit: Circuit, index: int, node: Affine) -> None:
        super().__init__(ring, plan, node, plan.stages[index])
        bsgs, output_packing = self.bsgs, self.bsgs.output_packing
        later = [stage.bsgs.babies for stage in plan.stages[index + 1 :] if stage.bsgs]
        self.wanted = {s: {b for babies in later for b in babies.get(s, ())} for s in node.terms}
        # (source, its ciphertext) -> baby step -> [((output ciphertext, giant step), plaintext)]
        self.products: dict[tuple[int, int], dict[int, list[tuple[tuple[int, int], Plaintext]]]]
        self.products = defaultdict(lambda: defaultdict(list))
        for source, matrix in node.terms.items():
            input_packing = packing.input_packing_of(
                circuit, source, plan.contract.request.packing, output_packing.block
            )
            e = packing.entries(matrix, input_packing, output_packing, self.positions)
            code = (
                e.source * output_packing.ciphertexts + e.target
            ) * output_packing.block + e.diagonal
            order = np.argsort(code)
            for k in np.split(order, np.flatnonzero(np.diff(code[order], prepend=-1)))[1:]:
                part, target, diagonal = (int(a[k[0]]) for a in (e.source, e.target, e.diagonal))
                baby = diagonal % bsgs.stride
                giant = diagonal - baby
                scale = self.weight_scales[source]
                # The giant rotation comes after the product, so the weights go the other way first.
                slots = self.slots(e.weight[k], e.block_index[k], e.position[k], bsgs.span)
                plaintext = ring.encode(np.roll(slots, giant * self.lanes), scale, self.stage.level)
                if not plaintext.is_zero():
                    self.products[source, part][baby].append(((target, giant), plaintext))

    def multiply(self, evaluation: Evaluation) -> dict[int, Ciphertext]:
        evaluator = self.ring.evaluator
        bsgs = self.bsgs
        rotate = evaluation.rotate
        sums: dict[tuple[int, int], Ciphertext] = {}

        def add(key: tuple[int, int], term: Ciphertext) -> None:
            if sums.setdefault(key, term) is not term:
                evaluator.add_inplace(sums[key], term)

        for (source, part), by_baby in self.products.items():
            for baby, rotated in self._baby_steps(evaluation, source, part, max(by_baby)):
                for key, plaintext in by_baby.get(baby, ()):
                    term = seal.Ciphertext()
                    evaluator.multiply_plain(rotated, plaintext, term)
                    add(key, term)

        for target in {target for target, _ in sums}:
            for higher, lower in itertools.pairwise(reversed(bsgs.giants)):  # Horner's rule
                if (target, higher) in sums:
                    add((target, lower), rotate(sums.pop((target, higher)), higher - lower))
            for step in bsgs.folds:
                add((target, 0), rotate(sums[target, 0], step))
        return {target: total for (target, _), total in sums.items()}

    def _baby_steps(
        self, evaluation: Evaluation, source: int, part: int, last: int
    ) -> Iterator[tuple[int, Ciphertext]]:
        """Yield each baby step up to `last`, with the source's ciphertext rotated by it.

        Each is rotated from the one before, unless an earlier layer has left it.
        """
        level = self.stage.level
        steps = self.bsgs.babies[source]
        rotated = self.ring.lowered(evaluation.values[source][part], level)
        yield 0, rotated
        for reached, baby in itertools.pairwise(steps[: steps.index(last) + 1]):
            made = evaluation.shared.get((source, part, baby))
            if made is not None and made.coeff_modulus_size() >= level:
                rotated = self.ring.lowered(made, level)
            else:
                rotated = evaluation.rotate(rotated, baby - reached)
                if baby in self.wanted[source]:
                    evaluation.shared[source, part, baby] = rotated
            yield baby, rotated


class MatrixLayer(AffineLayer):
    """For one ciphertext to a value. Weights are integers, and BLAS multiplies the residues."""

    def __init__(self, ring: Ring, plan: Plan, circuit: Circuit, index: int, node: Affine) -> None:
        super().__init__(ring, plan, node, plan.stages[index])
        places = node.layout.places
        self.inputs = []
        blocks = []
        for source, matrix in node.terms.items():
            self.inputs += [(source, place) for place in circuit[source].layout.places.tolist()]
            blocks.append(matrix.toarray() * self.weight_scales[source])
        weights = np.rint(np.hstack(blocks))
        self.targets = places[weights.any(1)].tolist()
        weights = weights[weights.any(1)]
        self.digits = [_digits(weights, q) for q in ring.primes[: self.stage.level]]

    def multiply(self, evaluation: Evaluation) -> dict[int, Ciphertext]:
        ring = self.ring
        parts = self.stage.parts
        values = evaluation.values
        inputs = [ring.view(values[source][place]).view(np.int64) for source, place in self.inputs]
        outputs = [ring.blank(parts, self.stage.level) for _ in self.targets]
        views = [ring.view(output).view(np.int64) for output in outputs]
        x = np.empty((len(inputs), ring.degree))
        total = np.empty((len(outputs), ring.degree))
        for part, row in itertools.product(range(parts), range(len(self.digits))):
            base, (first, *rest) = self.digits[row]
            for residues, source in zip(x, inputs, strict=True):
                residues[:] = source[part, row] if part < len(source) else 0
            np.matmul(first, x, out=total)
            for digit in rest:
                _reduce(total, ring.primes[row])
                total *= base
                total += digit @ x
            for start in range(0, len(views), _CACHED_ROWS):
                rows = _reduce(total[start : start + _CACHED_ROWS], ring.primes[row])
                for view, residues in zip(views[start:], rows, strict=False):
                    view[part, row] = residues
        return dict(zip(self.targets, outputs, strict=True))


def digit_bits(prime_bits: int, inputs: int) -> int:
    """The size of weight digit with which any sum of products is exact."""
    return EXACT_BITS - prime_bits - inputs.bit_length()


def _digits(weights: Floats, q: int) -> tuple[float, list[Floats]]:
    """Write the weights in a base small enough for exact products, highest digit first."""
    base = 2.0 ** digit_bits(q.bit_length(), weights.shape[1])
    digits = list[Floats]()
    weights = np.fmod(weights, q)
    while (np.abs(weights).sum(1).max(initial=0) + (base if digits else 0)) * q > 2**EXACT_BITS:
        higher = np.rint(weights / base)
        digits.append(weights - higher * base)
        weights = higher
    return base, [weights, *reversed(digits)]


def _reduce(x: Floats, q: int) -> Floats:
    """x mod q in place. Below 2^52, a rounded quotient never crosses a whole number."""
    quotient = x / q
    x -= np.multiply(np.floor(quotient, out=quotient), q, out=quotient)
    return x


def _split_by(group: Ints, count: int) -> list[Ints]:
    """For each group from 0 to count, the indices that belong to it."""
    ends = np.bincount(group, minlength=count).cumsum()
    return np.split(np.argsort(group, kind="stable"), ends)[:-1]
