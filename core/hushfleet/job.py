"""A training job, its checkpoint, the model that it makes, and the faults that devices report."""

import enum
from collections.abc import Iterable

from msgspec import field
from msgspec.structs import replace

from hushfleet.data.schema import Scaling
from hushfleet.ml.config import JobConfig
from hushfleet.ml.magnitudes import Typical
from hushfleet.ml.metrics import Validation
from hushfleet.support.errors import Error
from hushfleet.support.formats import Document, Versioned
from hushfleet.support.hashing import digest

# A job's sums are numbered: its vote on magnitudes, its statistics, each round from 1, and then
# its validation.
MAGNITUDES = -1
STATISTICS = 0


class Job(Document, frozen=True):
    """An order to train, signed by the owner. A device trains on nothing else."""

    KIND = "job"
    VERSION = 2  # a device that reads only version 1 would ignore the expiry

    version: int
    job_config: JobConfig = field(name="recipe")
    scaling: Scaling | None = None  # else the devices' statistics give it
    cloud_stage_only: bool = False
    # The digest of the baseline model: the released one, with which the new one is compared.
    baseline: bytes = field(default=b"", name="incumbent")
    # Short digests of the keys of the devices that were enrolled when it was signed. So a newer
    # device cannot be given an old job. And a revoked device cannot join the cohort, even if the
    # cloud withholds its revocation.
    devices: frozenset[bytes] = frozenset()
    expires: int = 0  # in Unix seconds. A job of version 1 has none, and so counts as expired.
    leased: bool = False  # whether devices also need a current lease from the owner

    def for_devices(self, public_keys: Iterable[bytes]) -> "Job":
        """Return a copy that invites the devices with these keys."""
        return replace(self, devices=frozenset(map(_short, public_keys)))

    def invites(self, public_key: bytes) -> bool:
        return _short(public_key) in self.devices

    @property
    def first_sum(self) -> int:
        """The number of the first sum. Under differential privacy, no statistics are taken."""
        return 1 if self.job_config.privacy.epsilon else MAGNITUDES

    @property
    def last_sum(self) -> int:
        """The number of the last sum. Under differential privacy, nothing is validated."""
        settings = self.job_config.training
        validates = settings.validation and not self.job_config.privacy.epsilon
        return settings.rounds + 1 if validates else settings.rounds

    def trains(self, parameter: str) -> bool:
        return not self.cloud_stage_only or parameter.startswith("cloud.")


class RoundReport(Document, frozen=True):
    """How one round of training went."""

    KIND = "round report"

    number: int
    devices: int  # 0 if the round was lost
    # Of the model that the round began with, on the devices' validation data. R² in a regression.
    edge_accuracy: float | None
    cloud_accuracy: float | None
    upload_bytes: int
    seconds: float


class TrainedModel(Document, frozen=True):
    """What a job ends in: the weights, the scaling that they expect, and how good they are."""

    KIND = "model"

    job_config: JobConfig = field(name="recipe")
    scaling: Scaling
    weights: bytes  # safetensors
    rounds: tuple[RoundReport, ...]
    anomaly_threshold: float | None = None
    validation: Validation | None = None
    # The baseline model's, on the same data.
    baseline_validation: Validation | None = field(default=None, name="incumbent_validation")
    far_devices: int | None = None  # whose data is far from the fleet's; None if nobody counted


class DatasetStatistics(Versioned, frozen=True):
    """What a job knows of the fleet's data."""

    scaling: Scaling
    class_weights: tuple[float, ...] = ()  # in the loss
    mean_examples: float | None = None  # of a device; None makes all devices count alike
    far_devices: int | None = None


class Checkpoint(Document, frozen=True):
    """A job as it is submitted, and after each sum: all that the ServerApp needs to carry on."""

    KIND = "checkpoint"

    signed_job: bytes
    owner: bytes  # the key that signed it
    authority: bytes
    weights: bytes  # safetensors
    baseline: bytes = field(default=b"", name="incumbent")  # a TrainedModel
    statistics: DatasetStatistics | None = field(default=None, name="census")
    optimizer: bytes = b""  # the strategy's moments, as safetensors
    rounds: tuple[RoundReport, ...] = ()
    model: TrainedModel | None = None
    failure: str = ""  # what to tell the owner, if the job ended with no model
    magnitudes: Typical = ()
    signed_lease: bytes = b""

    @property
    def ended(self) -> bool:
        return bool(self.model or self.failure)


class Fault(enum.IntEnum):
    """All that a device tells the cloud of an error. The text could hold data, so it stays home."""

    JOB_REFUSED = 101
    DATA_UNUSABLE = 102
    FAILED = 103
    ALREADY_CONTRIBUTED = 104
    BUDGET_SPENT = 105
    NOT_FINITE = 106
    EXPIRED = 107
    ASKED_TOO_OFTEN = 108
    NO_COLUMN = 1000  # plus the column's place among the job's channels and label


class Declined(Error):
    """A device will not take part, for a reason that has a code of its own."""

    def __init__(self, code: int, fault: str, hint: str = "") -> None:
        super().__init__(fault, hint)
        self.code = code


def _short(public_key: bytes) -> bytes:
    return digest(public_key)[:16]
