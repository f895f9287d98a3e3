"""Making CKKS keys in a child process, since SEAL never gives back the memory that it takes.

The child imports this module, so it imports as little as it can.
"""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.support import processes
from hushfleet.support.errors import InputError, StorageError
from hushfleet_edge import storage

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class CkksKeys:
    id: bytes
    secret: bytes
    evaluation: bytes | Path  # the evaluation keys, or the file that holds them
    evaluation_digest: bytes


def generate(plan: Plan, path: Path | None = None) -> CkksKeys:
    """Make keys here. With a `path`, the evaluation keys go there, and are never all in memory."""
    key = SecretKey.generate(plan)
    digest = hashlib.sha256()

    def pieces() -> Iterator[bytes]:
        for piece in key.evaluation_key_pieces():
            digest.update(piece)
            yield piece

    if path:
        storage.write_framed(path, pieces())
    evaluation = path or b"".join(pieces())
    return CkksKeys(key.id, key.to_bytes(), evaluation, digest.digest())


def generate_in_child(plan: Plan, path: Path) -> CkksKeys:
    try:
        with processes.Child() as child:
            return child.submit(generate, plan, path).result()
    except (OSError, StorageError, processes.ChildDied) as error:
        log.warning("making keys in the agent, since a child process failed: %s", error)
        return generate(plan)


def try_keys(plan: Plan) -> None:
    """Raise InputError unless a child process can make a key for the plan, and encrypt with it."""
    try:
        with processes.Child() as child:
            child.submit(_encrypt_zeros, plan).result()
    except (OSError, processes.ChildDied) as error:
        raise InputError(f"a key for it cannot be made here: {error}") from None


def _encrypt_zeros(plan: Plan) -> None:
    SecretKey.generate(plan).encrypt(np.zeros((1, *plan.contract.request.shape)))
