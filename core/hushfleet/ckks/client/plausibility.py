"""Telling damage from the decrypted slots, in a reply that no checksum vouches for.

A damaged coefficient adds a wave to every slot of its block. It shows in the spare slots, which
should hold zero, or as an answer that no input could give.

A sound reply's spare slots hold only noise, and its answers hold at least as much. That noise grows
with the values when an input is far from the samples, so the limit on it grows with the answers.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.ckks.contract import Contract
from hushfleet.ckks.plan import Plan
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import IntegrityError


@dataclass(frozen=True)
class ReplyLimits:
    """The largest magnitudes that a sound reply can decrypt to."""

    answer: float
    spare: float
    spare_share: float  # of the largest answer, which is the limit instead if that is more

    @classmethod
    def of_contract(cls, contract: Contract) -> Self:
        """Return limits that hold for any plan with this contract, and any input in range.

        A plan's max_error is 4 to 8 of the reply's steps.
        """
        return cls(answer=contract.capacity, spare=128 * contract.reply.step, spare_share=1 / 8)

    @classmethod
    def of_release(cls, plan: Plan) -> Self:
        """Return limits for a reply, where the plan's samples covered its input range."""
        return cls(
            answer=plan.output_bound + plan.max_error,
            spare=2 * plan.max_error,
            spare_share=1 / 256,
        )

    def check(self, answers: Floats, spare: Floats) -> None:
        """Raise if the slots are past these limits. The error names no value, as logs keep it."""
        largest = np.abs(answers).max()
        if largest > self.answer:
            raise IntegrityError("the reply is damaged: it holds an answer that no input can give")
        if np.abs(spare).max(initial=0) > max(self.spare, self.spare_share * largest):
            raise IntegrityError("the reply is damaged: slots that should be empty are not")
