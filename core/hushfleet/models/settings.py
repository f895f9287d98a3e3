"""A model's shape and how it is trained: the contents of a job's TOML file."""

from typing import Annotated

import msgspec
from msgspec import Meta

from hushfleet.data.schema import Schema


class Shape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    filters: Annotated[int, Meta(ge=4, le=256)] = 48
    blocks: Annotated[int, Meta(ge=1, le=8)] = 4
    latent: Annotated[int, Meta(ge=2, le=128)] = 16
    cloud_blocks: Annotated[int, Meta(ge=1, le=3)] = 2
    cloud_kernel: Annotated[int, Meta(ge=1, le=5)] = 4


class Training(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rounds: Annotated[int, Meta(ge=1, le=10_000)] = 40
    steps: Annotated[int, Meta(ge=1, le=100_000)] = 24
    batch: Annotated[int, Meta(ge=1, le=4096)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.003
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.15
    min_devices: Annotated[int, Meta(ge=1)] = 3
    round_timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 600
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    data: Schema
    model: Shape = Shape()
    training: Training = Training()

    @property
    def cloud_kernel(self) -> int:
        """A table's rows form no sequence, so the cloud sees each alone."""
        return 1 if self.data.window == 1 else self.model.cloud_kernel

    @property
    def context(self) -> int:
        """How many earlier latents the cloud stage reads for each answer."""
        return int(self.cloud_kernel**self.model.cloud_blocks) - 1
