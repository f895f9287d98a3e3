"""A model's shape and how it is trained: the contents of a job's TOML file."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfleet.data.schema import Schema
from hushfleet.formats import Versioned

# A sum of fewer would let one device, or the cloud with one device, work out another's update.
MIN_DEVICES, MAX_DEVICES = 3, 256


class Shape(Versioned, frozen=True, forbid_unknown_fields=True):
    filters: Annotated[int, Meta(ge=4, le=256)] = 48
    blocks: Annotated[int, Meta(ge=1, le=8)] = 4
    latent: Annotated[int, Meta(ge=2, le=128)] = 16
    cloud_blocks: Annotated[int, Meta(ge=1, le=3)] = 2
    cloud_kernel: Annotated[int, Meta(ge=1, le=5)] = 4


class Training(Versioned, frozen=True, forbid_unknown_fields=True):
    rounds: Annotated[int, Meta(ge=1, le=10_000)] = 30
    steps: Annotated[int, Meta(ge=1, le=100_000)] = 24
    batch: Annotated[int, Meta(ge=1, le=4096)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.003
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.15
    balance: Annotated[float, Meta(ge=0, le=1)] = 0.5
    strategy: Literal["fedavg", "fedprox", "fedadam"] = "fedavg"
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.6
    proximal_mu: Annotated[float, Meta(gt=0, le=100)] = 0.01
    server_learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.02
    max_update_norm: Annotated[float, Meta(gt=0, le=1000)] = 32
    min_devices: Annotated[int, Meta(ge=MIN_DEVICES, le=MAX_DEVICES)] = MIN_DEVICES
    round_timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 600
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0


class Privacy(Versioned, frozen=True, forbid_unknown_fields=True):
    """DP-SGD, which `epsilon` turns on. Its unit is one row of a table, or one window."""

    epsilon: Annotated[float, Meta(ge=0.2, le=100)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, le=0.01)] = 1e-5
    budget: Annotated[float, Meta(gt=0, le=1000)] | None = None  # over all jobs; else `epsilon`
    sample_rate: Annotated[float, Meta(gt=0, le=1)] = 0.1
    steps: Annotated[int, Meta(ge=1, le=10_000)] = 5

    def __post_init__(self) -> None:
        if self.budget and not (self.epsilon and self.epsilon <= self.budget):
            raise ValueError("a privacy budget needs an epsilon that is no larger")


class Recipe(Versioned, frozen=True, forbid_unknown_fields=True):
    data: Schema
    model: Shape = Shape()
    training: Training = Training()
    privacy: Privacy = Privacy()

    def __post_init__(self) -> None:
        undeclared = [name for name in self.data.scaled_columns if name not in self.data.ranges]
        if self.privacy.epsilon and undeclared:
            raise ValueError(
                "under differential privacy no statistics leave a device, so [data.ranges] "
                f"must give the usual [low, high] of {', '.join(undeclared[:8])}"
            )

    @property
    def cloud_kernel(self) -> int:
        """A table's rows form no sequence, so the cloud sees each alone."""
        return 1 if self.data.window == 1 else self.model.cloud_kernel

    @property
    def context(self) -> int:
        """How many earlier latents the cloud stage reads for each answer."""
        return int(self.cloud_kernel**self.model.cloud_blocks) - 1
