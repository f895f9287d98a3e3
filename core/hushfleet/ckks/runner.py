"""The side that has no key: it runs a plan on requests."""

import functools

import numpy as np
from tenseal import sealapi as seal

from hushfleet.ckks import circuit, torus, wire
from hushfleet.ckks.layers import DiagonalLayer, MatrixLayer
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.ring import Ciphertext, Ring
from hushfleet.errors import IntegrityError


class Program:
    """A plan with its weights encoded. Runners for different keys can share one."""

    def __init__(self, plan: Plan) -> None:
        parameters = plan.contract.parameters
        self.plan, self.circuit = plan, circuit.from_bytes(plan.circuit)
        self.ring = Ring(parameters.degree, parameters.primes, parameters.special)
        kind = MatrixLayer if plan.contract.positions == 1 else DiagonalLayer
        self.layers = {
            index: kind(self.ring, plan, self.circuit, index)
            for index, node in enumerate(self.circuit)
            if isinstance(node, circuit.Affine)
        }
        self.answer_powers = plan.contract.reply.sheets.powers(
            parameters.degree, plan.contract.lanes
        )
        self.last_use = {s: i for i, node in enumerate(self.circuit) for s in circuit.sources(node)}


class Runner:
    """Runs a plan on the requests of one secret key, given that key's `evaluation_keys()`."""

    def __init__(self, plan: Plan | Program, evaluation_keys: bytes) -> None:
        self._program = plan if isinstance(plan, Program) else Program(plan)
        self._ring, self._contract = self._program.ring, self._program.plan.contract
        ring, contract = self._ring, self._contract
        wire.parse(wire.Kind.KEYS, contract, evaluation_keys)  # before making room for them
        elements = [ring.galois_element(step) for step in contract.rotations]
        self._relinearization = ring.blank_keys(seal.RelinKeys, [2] * contract.relinearizes)
        self._rotation = ring.blank_keys(seal.GaloisKeys, elements)
        self.rekey(evaluation_keys)

    def rekey(self, evaluation_keys: bytes) -> None:
        """Serve another secret key from now on. This is quicker than making a new runner."""
        contract, self.key_id = self._contract, b""
        message = wire.parse(wire.Kind.KEYS, contract, evaluation_keys)
        digits = self._ring.key_digits(contract.rotations, self._relinearization, self._rotation)
        for index, digit in enumerate(digits):
            view = self._ring.view(digit)
            wire.unpack_fresh(message.body, index, contract.parameters.key_primes, view)
        self.key_id = message.key_id

    def run(self, request: bytes) -> bytes:
        contract = self._contract
        message = wire.parse(wire.Kind.REQUEST, contract, request, self.key_id)
        try:
            fractions = [
                self._answers(output)
                for group in range(wire.groups(contract, message.rows))
                for output in self._evaluate(message, group)
            ]
        except RuntimeError as error:  # SEAL's refusal of a result that hides nothing
            raise IntegrityError(f"the request or its keys are not sound: {error}") from None
        body = wire.pack_reply(contract, map(np.stack, zip(*fractions, strict=True)))
        return wire.frame(wire.Kind.REPLY, contract, self.key_id, message.rows, *body)

    def _evaluate(self, message: wire.Message, group: int) -> list[Ciphertext]:
        program, ring = self._program, self._ring
        count = self._contract.request.spread.ciphertexts(self._contract.positions)
        values = {0: [ring.blank(2, len(ring.primes)) for _ in range(count)]}
        for index, ciphertext in enumerate(values[0], group * count):
            wire.unpack_fresh(message.body, index, ring.primes, ring.view(ciphertext))
        for index, node in enumerate(program.circuit[1:], 1):
            if isinstance(node, circuit.Product):
                multiply = functools.partial(self._multiply, index)
                values[index] = list(map(multiply, values[node.left], values[node.right]))
            else:
                values[index] = program.layers[index](values, self._rotate)
            values = {i: v for i, v in values.items() if program.last_use.get(i, index + 1) > index}
        return values[len(program.circuit) - 1]

    def _multiply(self, index: int, left: Ciphertext, right: Ciphertext) -> Ciphertext:
        ring, program = self._ring, self._program
        stage, product = program.plan.stages[index], seal.Ciphertext()
        if left is not right:
            factors = (ring.lowered(factor, stage.level) for factor in (left, right))
            ring.evaluator.multiply(*factors, product)
        elif program.last_use[circuit.sources(program.circuit[index])[0]] == index:
            ring.evaluator.square_inplace(product := ring.lowered(left, stage.level))
        else:
            ring.evaluator.square(ring.lowered(left, stage.level), product)
        if stage.parts == 2:
            ring.evaluator.relinearize_inplace(product, self._relinearization)
        return product

    def _rotate(self, ciphertext: Ciphertext, positions: int) -> Ciphertext:
        element = self._ring.galois_element(positions * self._contract.lanes)
        rotated = seal.Ciphertext()
        self._ring.evaluator.apply_galois(ciphertext, element, self._rotation, rotated)
        return rotated

    def _answers(self, output: Ciphertext) -> list[torus.Fractions]:
        """Keep only the answers of the first part. Without the rest, partial sums stay shut."""
        ring, form = self._ring, self._contract.reply
        primes, powers = ring.primes[: form.level], self._program.answer_powers
        output.resize(len(form.bits))
        ring.evaluator.transform_from_ntt_inplace(output)
        first, *others = ring.view(output)
        parts = zip([torus.real_half(first[:, powers], primes), *others], form.bits, strict=True)
        return [torus.from_residues(part, primes, bits) for part, bits in parts]
