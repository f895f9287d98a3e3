"""Finding out whether this machine can make the keys of a new release.

This is apart from the trial of the device stage, so that its child process loads no ONNX Runtime.
"""

import numpy as np

from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.support import processes
from hushfleet.support.errors import InputError


def try_keys(plan: Plan) -> None:
    """Raise InputError unless a child process can make a key for the plan, and encrypt with it."""
    try:
        with processes.Child() as child:
            child.submit(_encrypt_zeros, plan).result()
    except (OSError, processes.ChildDied) as error:
        raise InputError(f"a key for it cannot be made here: {error}") from None


def _encrypt_zeros(plan: Plan) -> None:
    SecretKey.generate(plan).encrypt(np.zeros((1, *plan.contract.request.shape)))
