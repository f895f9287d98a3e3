"""The plan that `tune` chose, which the owner's folder keeps for the next release."""

import hashlib
from pathlib import Path

from hushfleet.ckks.plan import Plan
from hushfleet.ml import cloud_plan
from hushfleet.ml.split_model import SplitModel
from hushfleet.support import files
from hushfleet.support.errors import Error
from hushfleet.support.formats import Document


class _TunedPlan(Document, frozen=True):
    KIND = "tuned plan"

    fingerprint: bytes  # of the cloud stage that it was made for
    plan: Plan


def path(owner_folder: Path) -> Path:
    return owner_folder / "tuned-plan"


def save(owner_folder: Path, network: SplitModel, plan: Plan) -> None:
    saved = _TunedPlan(_fingerprint(network), plan)
    files.write(path(owner_folder), saved.to_bytes(), replace=True)


def is_tuned(owner_folder: Path, network: SplitModel) -> bool:
    """Return whether the owner has tuned a plan for exactly this cloud stage."""
    tuned = _load(owner_folder)
    return tuned is not None and tuned.fingerprint == _fingerprint(network)


def for_release(owner_folder: Path, network: SplitModel) -> Plan:
    """Return the tuned plan if it was made for these weights, and otherwise compile one.

    Training again must not undo what the owner asked for, so a fresh plan keeps the tuned one's
    security, error and request length.
    """
    tuned = _load(owner_folder)
    if not tuned:
        return cloud_plan.compile_stage(network)
    if tuned.fingerprint == _fingerprint(network):
        return tuned.plan
    return cloud_plan.compile_like(tuned.plan, network)


def _load(owner_folder: Path) -> _TunedPlan | None:
    file = path(owner_folder)
    try:
        return _TunedPlan.load(file) if file.exists() else None
    except Error as error:
        raise type(error)(error.fault, "Run `hushfleet tune` again, or delete it.") from None


def _fingerprint(network: SplitModel) -> bytes:
    digest = hashlib.sha256(network.cloud.description().encode())
    for weights in network.cloud.state_dict().values():
        digest.update(weights.numpy().tobytes())
    return digest.digest()
