"""Making a period's keys in a child process, since SEAL never gives back the memory it takes."""

import logging
from collections.abc import Callable
from concurrent.futures import BrokenExecutor

import numpy as np

from hushfleet.access.bundles import DeviceBundle
from hushfleet.access.terms import Charter
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.secret import SecretKey
from hushfleet.errors import InputError
from hushfleet_edge.sealing import NewKey, Period, Sealer
from hushfleet_edge.supervisor import in_child

log = logging.getLogger(__name__)


class LeanSealer(Sealer):
    def __init__(
        self, bundle: DeviceBundle, period: Period | None, keep: Callable[[NewKey], None]
    ) -> None:
        super().__init__(bundle, period, keep)
        self._bundle = bundle

    def _renew(self, plan: Plan, now: float, year: int, locks: bytes) -> Period:
        self._key.cache_clear()  # so that the new key takes the old one's memory
        try:
            key = in_child(_new_key, self._bundle, self._charter, plan, now, year, locks).result()
        except (OSError, BrokenExecutor) as error:
            log.warning("making keys in the agent, since a child process failed: %s", error)
            return super()._renew(plan, now, year, locks)
        self._keep(key)
        return key.period


def try_keys(plan: Plan) -> None:
    """Raise unless this machine can make a key for the plan, and encrypt with it."""
    try:
        in_child(_encrypt_zeros, plan).result()
    except (OSError, BrokenExecutor) as error:
        raise InputError(f"a key for it cannot be made here: {error}") from None


def _encrypt_zeros(plan: Plan) -> None:
    SecretKey.generate(plan).encrypt(np.zeros((1, *plan.contract.request.shape)))


def _new_key(
    bundle: DeviceBundle, charter: Charter, plan: Plan, now: float, year: int, locks: bytes
) -> NewKey:
    made = list[NewKey]()
    sealer = Sealer(bundle, None, made.append)
    sealer.adopt(charter)
    sealer._renew(plan, now, year, locks)
    return made[0]
