"""A network's cloud stage as a CKKS plan."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from hushfleet.ckks.compiler import compilation
from hushfleet.ckks.layout import MAX_VALUES, ceil_power
from hushfleet.ckks.plan import Plan
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.config import JobConfig
from hushfleet.support import files
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import Error
from hushfleet.support.formats import Document

# Scores are logits, so this moves a probability by at most half a percentage point.
MAX_SCORE_ERROR = 0.01
# Retrained weights may give larger scores, and the cloud adds up a day's replies.
SPARE_BITS = 10
# Of those, the ones that also buy precision. A table's cloud stage has little to learn at first,
# so retraining multiplies its gains, and it sends few enough requests to pay for that.
_RETRAINING_BITS, _RETRAINING_BITS_OF_A_TABLE = 2, 7
# Latent values in one request: a full ciphertext at degree 8192.
_REQUEST_VALUES = 4096


class _Tuned(Document, frozen=True):
    KIND = "tuned plan"

    fingerprint: bytes  # of the cloud stage that it was made for
    plan: Plan


def tuned_path(owner_folder: Path) -> Path:
    return owner_folder / "tuned-plan"


def save_tuned(owner_folder: Path, network: Network, plan: Plan) -> None:
    saved = _Tuned(_fingerprint(network), plan)
    files.write(tuned_path(owner_folder), saved.to_bytes(), replace=True)


def is_tuned(owner_folder: Path, network: Network) -> bool:
    """Whether the owner has tuned a plan for exactly this cloud stage."""
    tuned = _load_tuned(owner_folder)
    return tuned is not None and tuned.fingerprint == _fingerprint(network)


def for_release(owner_folder: Path, network: Network) -> Plan:
    """The tuned plan if it was made for these weights, and otherwise a fresh one.

    Training again must not undo what the owner asked for, so a fresh plan keeps the tuned one's
    security, error and request length.
    """
    if not (tuned := _load_tuned(owner_folder)):
        return compile_stage(network)
    if tuned.fingerprint == _fingerprint(network):
        return tuned.plan
    contract = tuned.plan.contract
    windows, security = contract.reply.shape[-1], contract.parameters.security
    windows = min(windows, most_windows(network.job_config))
    return prepare(network, windows, tuned.plan.max_error, security).solution.plan


def recompile_stage(plan: Plan, network: Network) -> Plan:
    """The same keys and requests, with this network's cloud stage."""
    return compilation.recompile(plan, network.cloud, latent_samples(*plan.contract.request.shape))


def compile_stage(network: Network) -> Plan:
    return prepare(network, usual_windows(network.job_config)).solution.plan


def prepare(
    network: Network, windows: int, max_error: float = MAX_SCORE_ERROR, security: int = 128
) -> compilation.Compilation:
    """The cloud stage, traced for requests of this many windows."""
    samples = latent_samples(network.job_config.model.latent, network.job_config.context + windows)
    bits = _RETRAINING_BITS if network.job_config.data.window > 1 else _RETRAINING_BITS_OF_A_TABLE
    task = compilation.prepare(network.cloud, samples, 1, max_error, (-1, 1), security, bits)
    return dataclasses.replace(task, summing_bits=SPARE_BITS - bits)


def usual_windows(job_config: JobConfig) -> int:
    steps = _REQUEST_VALUES // ceil_power(job_config.model.latent)
    return max(steps, ceil_power(2 * job_config.context + 2)) - job_config.context


def most_windows(job_config: JobConfig) -> int:
    """Twice the usual steps, if a request can hold them."""
    steps = min(
        2 * (usual_windows(job_config) + job_config.context), MAX_VALUES // job_config.model.latent
    )
    return steps - job_config.context


def latent_samples(width: int, steps: int) -> Floats:
    """The owner has no latents, so these cover their range: steady, switching and random."""
    rng = np.random.default_rng(0)
    return np.array(
        [
            np.tanh(rng.normal(0, spread, (width, steps))).repeat(held, axis=1)[:, :steps]
            for held in (1, 4, 16, 32)
            for spread in (0.5, 1, 2, 8)
        ]
    )


def _load_tuned(owner_folder: Path) -> _Tuned | None:
    path = tuned_path(owner_folder)
    try:
        return _Tuned.load(path) if path.exists() else None
    except Error as error:
        raise type(error)(error.fault, "Run `hushfleet tune` again, or delete it.") from None


def _fingerprint(network: Network) -> bytes:
    digest = hashlib.sha256(repr(network.cloud).encode())
    for weights in network.cloud.state_dict().values():
        digest.update(weights.numpy().tobytes())
    return digest.digest()
