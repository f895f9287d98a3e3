"""The side that has no key: it runs a plan on requests."""

import threading

import numpy as np

from hushfleet.ckks import wire
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.runtime.key_switching import EvaluationKeys
from hushfleet.ckks.runtime.program import Program, as_integrity_error
from hushfleet.support.errors import InputError, IntegrityError


class Runner:
    """Runs a plan on the requests of one secret key, given that key's `evaluation_keys()`."""

    def __init__(self, plan: Plan | Program, evaluation_keys: bytes) -> None:
        self._program = plan if isinstance(plan, Program) else Program(plan)
        self._contract = self._program.plan.contract
        # Check the keys before making room for them.
        keys = wire.parse(wire.MessageKind.KEYS, self._contract, evaluation_keys)
        self._keys = EvaluationKeys(self._program.rns, self._contract)
        self._keys_lock = threading.Lock()  # `rekey` writes over the keys that `run` reads
        self._load(keys)

    def rekey(self, evaluation_keys: bytes) -> None:
        """Serve another secret key from now on. This is quicker than making a new runner."""
        self._load(wire.parse(wire.MessageKind.KEYS, self._contract, evaluation_keys))

    def switch_to(self, plan: Plan | Program) -> None:
        """Run another plan from now on, with the keys that are loaded. It must take those."""
        program = plan if isinstance(plan, Program) else Program(plan)
        if program.plan.contract.input_digest != self._contract.input_digest:
            raise InputError("the plan does not take this runner's keys")
        with self._keys_lock:
            self._program = program
            self._contract = program.plan.contract

    def _load(self, message: wire.CkksMessage) -> None:
        with self._keys_lock:
            self.key_id = b""  # if these keys prove damaged, no request may run on half of them
            self._keys.load(message)
            self._keys_verified = message.verified
            self.key_id = message.key_id

    @as_integrity_error("the request, its keys or the plan are not sound")
    def run(self, request: bytes) -> bytes:
        """Return the encrypted reply to a request."""
        with self._keys_lock:
            contract = self._contract
            if not self.key_id:
                raise IntegrityError("the last evaluation keys were damaged", "Rekey the runner.")
            message = wire.parse(wire.MessageKind.REQUEST, contract, request, self.key_id)
            verified = message.verified and self._keys_verified
            evaluator = self._program.evaluator(message.form)
            fractions = [
                output
                for group in range(wire.groups(contract, message.rows))
                for output in evaluator.answers(self._keys, message, group)
            ]
        body = wire.pack_reply(contract, map(np.stack, zip(*fractions, strict=True)))
        kind = wire.MessageKind.REPLY
        return wire.frame(
            kind,
            contract,
            message.key_id,
            message.rows,
            *body,
            verified=verified,
            form=message.form,
        )
