"""Making a period's keys in a child process, since SEAL never gives back the memory it takes."""

import logging

import numpy as np

from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.support import processes
from hushfleet.support.errors import InputError
from hushfleet_edge.uplink.sealing import NewKey, Order, make_key

log = logging.getLogger(__name__)


def make_key_apart(order: Order) -> NewKey:
    try:
        return processes.call(make_key, order).result()
    except (OSError, processes.ChildDied) as error:
        log.warning("making keys in the agent, since a child process failed: %s", error)
        return make_key(order)


def try_keys(plan: Plan) -> None:
    """Raise unless this machine can make a key for the plan, and encrypt with it."""
    try:
        processes.call(_encrypt_zeros, plan).result()
    except (OSError, processes.ChildDied) as error:
        raise InputError(f"a key for it cannot be made here: {error}") from None


def _encrypt_zeros(plan: Plan) -> None:
    SecretKey.generate(plan).encrypt(np.zeros((1, *plan.contract.request.shape)))
