"""What each reader is told of the fleet's devices. The cloud knows only those that have called."""

import functools
import time

from hushfleet.access.abe import policy
from hushfleet.access.member_config import Access, Standing
from hushfleet_owner.ledger import Ledger, Member


def for_reader(reader: Member, ledger: Ledger, now: float) -> dict[str, Standing]:
    """Return each device's standing: whether it is revoked, and what this reader's key opens."""
    # An auditor's policy may name years. Those to come count too, since the list is kept.
    years = range(time.gmtime(ledger.actions[0].time).tm_year, time.gmtime(now).tm_year + 2)
    opened = functools.cache(functools.partial(_opened, reader, years))
    standings = {}
    for name, accesses in ledger.accesses.items():
        is_revoked = ledger.members[name].public_key in ledger.revoked
        standing = Standing.REVOKED if is_revoked else Standing(0)
        for access in accesses:
            standing |= opened(access)
        standings[name] = standing
    return standings


def _opened(reader: Member, years: range, access: Access) -> Standing:
    """Return what a reader's key opens of a device that seals under these policies."""
    if reader.audits:
        text, kind = reader.audits
        rule = policy.parse(text)
        answers = bool(access.tags) and any(rule.admits(access.tagged(y, kind)) for y in years)
        signal = answers and kind == "signal"
    else:
        signal = policy.parse(access.signal).admits(reader.attributes)
        answers = signal or policy.parse(access.read).admits(reader.attributes)
    return Standing(answers * Standing.OPENS_ANSWERS | signal * Standing.OPENS_SIGNAL)
