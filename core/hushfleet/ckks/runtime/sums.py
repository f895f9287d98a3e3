"""Adding replies slot by slot, with no key: their fractions of the modulus simply add."""

from collections.abc import Sequence

from hushfleet.ckks import wire
from hushfleet.ckks.plan import Plan
from hushfleet.support.errors import InputError


def most_addends(plan: Plan) -> int:
    """Return how many replies can be added up before their sum could overflow."""
    return max(1, int(plan.contract.capacity / plan.output_bound))


def add_replies(plan: Plan, replies: Sequence[bytes]) -> bytes:
    """Return the sum of replies that are for one key, and have the same shape.

    The sum is verified only if every addend is, so that its own checksum hides no damage.
    """
    contract = plan.contract
    first = wire.parse(wire.MessageKind.REPLY, contract, replies[0])
    totals = wire.unpack_reply(contract, first)
    verified = first.verified
    for reply in replies[1:]:
        message = wire.parse(wire.MessageKind.REPLY, contract, reply, first.key_id)
        if (message.rows, message.form) != (first.rows, first.form):
            raise InputError("replies with different numbers of rows or steps cannot be added")
        verified &= message.verified
        for total, part in zip(totals, wire.unpack_reply(contract, message), strict=True):
            total += part
    wrapped = (total & 2**bits - 1 for total, bits in zip(totals, contract.reply.bits, strict=True))
    body = wire.pack_reply(contract, wrapped)
    return wire.frame(
        wire.MessageKind.REPLY,
        contract,
        first.key_id,
        first.rows,
        *body,
        verified=verified,
        form=first.form,
    )
