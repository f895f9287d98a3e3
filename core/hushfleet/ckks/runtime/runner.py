"""The side that has no key: it runs a plan on requests."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import numpy as np
from tenseal import sealapi as seal

from hushfleet.ckks import circuit, wire
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.ring import modulus_switching
from hushfleet.ckks.ring.seal import Ciphertext, Ring
from hushfleet.ckks.runtime.layers import DiagonalLayer, Evaluation, MatrixLayer
from hushfleet.support.errors import InputError, IntegrityError


@contextlib.contextmanager
def _as_integrity_error(fault: str) -> Iterator[None]:
    """Report a failure inside as an IntegrityError that begins with `fault`.

    SEAL refuses a result that hides nothing, and a plan whose parts do not fit each other.
    """
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise IntegrityError(f"{fault}: {error}") from None


class Program:
    """A plan with its weights encoded. Runners for different keys can share one."""

    @_as_integrity_error("the plan is damaged")
    def __init__(self, plan: Plan) -> None:
        """Encode the weights, and drop the circuit's matrices, which take as much memory again."""
        if not isinstance(plan, Plan):
            raise InputError(f"a runner takes a Plan, not {type(plan).__name__}")
        contract, parameters = plan.contract, plan.contract.parameters
        self.plan = plan
        nodes = circuit.from_bytes(plan.circuit)
        self.ring = Ring(parameters.degree, parameters.primes, parameters.special)
        kind = MatrixLayer if contract.positions == 1 else DiagonalLayer
        self.layers = {
            index: kind(self.ring, plan, nodes, index, node)
            for index, node in enumerate(nodes)
            if isinstance(node, circuit.Affine)
        }
        self.answer_powers = contract.reply.packing.powers(parameters.degree, contract.lanes)
        self.sources = [*map(circuit.sources, nodes)]
        self.last_use = {s: index for index, read in enumerate(self.sources) for s in read}


class Runner:
    """Runs a plan on the requests of one secret key, given that key's `evaluation_keys()`."""

    def __init__(self, plan: Plan | Program, evaluation_keys: bytes) -> None:
        self._program = plan if isinstance(plan, Program) else Program(plan)
        self._ring = self._program.ring
        self._contract = self._program.plan.contract
        ring, contract = self._ring, self._contract
        # Check the keys before making room for them.
        keys = wire.parse(wire.MessageKind.KEYS, contract, evaluation_keys)
        elements = [ring.galois_element(step) for step in contract.rotations]
        self._relinearization = ring.blank_keys(seal.RelinKeys, [2] * contract.relinearizes)
        self._rotation = ring.blank_keys(seal.GaloisKeys, elements)
        self._keys_lock = threading.Lock()  # `rekey` writes over the keys that `run` reads
        self._load(keys)

    def rekey(self, evaluation_keys: bytes) -> None:
        """Serve another secret key from now on. This is quicker than making a new runner."""
        self._load(wire.parse(wire.MessageKind.KEYS, self._contract, evaluation_keys))

    def _load(self, message: wire.CkksMessage) -> None:
        contract = self._contract
        digits = self._ring.key_digits(contract.rotations, self._relinearization, self._rotation)
        with self._keys_lock:
            self.key_id = b""  # if these keys prove damaged, no request may run on half of them
            for index, digit in enumerate(digits):
                view = self._ring.view(digit)
                wire.unpack_fresh(message.body, index, contract.parameters.key_primes, view)
            self._keys_verified = message.verified
            self.key_id = message.key_id

    @_as_integrity_error("the request, its keys or the plan are not sound")
    def run(self, request: bytes) -> bytes:
        """Return the encrypted reply to a request."""
        contract = self._contract
        with self._keys_lock:
            if not self.key_id:
                raise IntegrityError("the last evaluation keys were damaged", "Rekey the runner.")
            message = wire.parse(wire.MessageKind.REQUEST, contract, request, self.key_id)
            verified = message.verified and self._keys_verified
            fractions = [
                self._answers(output)
                for group in range(wire.groups(contract, message.rows))
                for output in self._evaluate(message, group)
            ]
        body = wire.pack_reply(contract, map(np.stack, zip(*fractions, strict=True)))
        return wire.frame(
            wire.MessageKind.REPLY, contract, message.key_id, message.rows, *body, verified=verified
        )

    def _evaluate(self, message: wire.CkksMessage, group: int) -> list[Ciphertext]:
        """Run the circuit on one group of lanes, and free each value after its last use."""
        program, ring = self._program, self._ring
        count = self._contract.request_ciphertexts
        values = {0: [ring.blank(2, len(ring.primes)) for _ in range(count)]}
        for index in range(count):
            view = ring.view(values[0][index])
            wire.unpack_fresh(message.body, group * count + index, ring.primes, view)
        evaluation = Evaluation(values, self._rotate)
        for index, read in enumerate(program.sources[1:], 1):
            if index in program.layers:
                values[index] = program.layers[index](evaluation)
            else:
                multiply = functools.partial(self._multiply, index)
                values[index] = list(map(multiply, *(values[source] for source in read)))
            for spent in {source for source in read if program.last_use[source] == index}:
                del values[spent]
            evaluation.shared = {k: c for k, c in evaluation.shared.items() if k[0] in values}
        return values[len(program.sources) - 1]

    def _multiply(self, index: int, left: Ciphertext, right: Ciphertext) -> Ciphertext:
        ring, program = self._ring, self._program
        stage = program.plan.stages[index]
        product = seal.Ciphertext()
        if left is not right:
            factors = (ring.lowered(factor, stage.level) for factor in (left, right))
            ring.evaluator.multiply(*factors, product)
        elif program.last_use[program.sources[index][0]] == index:
            product = ring.lowered(left, stage.level)
            ring.evaluator.square_inplace(product)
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

    def _answers(self, output: Ciphertext) -> list[modulus_switching.Fractions]:
        """Return each part of an output ciphertext, as fractions of the modulus.

        Of the first part, only the coefficients that hold answers are kept. Without the others, the
        key's holder cannot decrypt the partial sums.
        """
        ring, reply_spec = self._ring, self._contract.reply
        primes = ring.primes[: reply_spec.level]
        powers = self._program.answer_powers
        output.resize(len(reply_spec.bits))
        ring.evaluator.transform_from_ntt_inplace(output)
        first, *others = ring.view(output)
        answers = modulus_switching.real_half(first[:, powers], primes)
        parts = zip([answers, *others], reply_spec.bits, strict=True)
        return [modulus_switching.from_residues(part, primes, bits) for part, bits in parts]
