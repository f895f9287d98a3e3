"""A training job, and what comes of it."""

import enum

from hushfleet.data.schema import Scaling
from hushfleet.formats import Document
from hushfleet.models.settings import Recipe


class Job(Document, frozen=True):
    """Signed by the owner. A device trains on nothing else."""

    KIND = "job"

    version: int
    recipe: Recipe


class RoundReport(Document, frozen=True):
    KIND = "round report"

    number: int
    devices: int
    # On the devices' validation data, or None if they have none.
    edge_accuracy: float | None
    cloud_accuracy: float | None
    upload_bytes: int
    seconds: float


class Model(Document, frozen=True):
    KIND = "model"

    recipe: Recipe
    scaling: Scaling
    weights: bytes  # safetensors
    rounds: tuple[RoundReport, ...]


class Fault(enum.IntEnum):
    """All that a device tells the cloud of an error. The text could hold data, so it stays home."""

    JOB_REFUSED = 101
    DATA_UNUSABLE = 102
    FAILED = 103
