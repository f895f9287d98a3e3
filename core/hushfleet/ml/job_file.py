"""A job's TOML file: its tables, with their limits and today's defaults.

These classes are never stored. `job_config` turns them into what the owner signs, so a default,
a limit or a key can change here without changing what any stored job or release means.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.schema import Schema
from hushfleet.ml.config import (
    MAX_DEVICES,
    MIN_DEVICES,
    JobConfig,
    ModelConfig,
    PrivacyConfig,
    TrainingConfig,
)
from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet.support.files import TomlTable

DEFAULT_WINDOW = 128


class DataTable(TomlTable, frozen=True):
    channels: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1024)]
    label: str = ""
    classes: Annotated[tuple[str | int, ...], Meta(max_length=256)] = ()
    window: Annotated[int, Meta(ge=1, le=4096)] = DEFAULT_WINDOW
    regression: bool = False
    read: ReadOptions = DEFAULTS
    aliases: dict[str, str | int] = msgspec.field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = msgspec.field(default_factory=dict)
    rate: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None

    def signed(self) -> Schema:
        return Schema(**asdict(self))


class ModelTable(TomlTable, frozen=True):
    filters: Annotated[int, Meta(ge=4, le=256)] = 48
    blocks: Annotated[int, Meta(ge=1, le=8)] = 4
    latent: Annotated[int, Meta(ge=2, le=128)] = 16
    cloud_blocks: Annotated[int, Meta(ge=1, le=3)] = 2
    cloud_kernel: Annotated[int, Meta(ge=1, le=5)] = 4

    def signed(self) -> ModelConfig:
        return ModelConfig(**asdict(self))


class TrainingTable(TomlTable, frozen=True):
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

    def signed(self) -> TrainingConfig:
        return TrainingConfig(**asdict(self))


class PrivacyTable(TomlTable, frozen=True):
    epsilon: Annotated[float, Meta(ge=0.2, le=100)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, le=0.01)] = 1e-5
    budget: Annotated[float, Meta(gt=0, le=1000)] | None = None
    sample_rate: Annotated[float, Meta(gt=0, le=1)] = 0.1
    steps: Annotated[int, Meta(ge=1, le=10_000)] = 5

    def signed(self) -> PrivacyConfig:
        return PrivacyConfig(**asdict(self))


class JobFile(TomlTable, frozen=True):
    data: DataTable
    model: ModelTable = ModelTable()
    training: TrainingTable = TrainingTable()
    privacy: PrivacyTable = PrivacyTable()

    def job_config(self) -> JobConfig:
        """Return what the owner signs, or raise ValueError if the settings conflict."""
        return job_config_for(
            self.data.signed(), self.model.signed(), self.training.signed(), self.privacy.signed()
        )


def job_config_for(
    data: Schema,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    privacy: PrivacyConfig | None = None,
) -> JobConfig:
    """Return a job config with today's defaults for the parts that are not given."""
    return JobConfig(
        data=data,
        model=model or ModelTable().signed(),
        training=training or TrainingTable().signed(),
        privacy=privacy or PrivacyTable().signed(),
    )


def read(given: Path | Mapping[str, Any], *, epsilon: float | None = None) -> JobConfig:
    """Read a job's file, or its tables as a dict. An `epsilon` takes the place of the job's own."""
    if isinstance(given, Path):
        source = str(given)
        job = files.read_settings(given, JobFile)
    else:
        source = "the job"
        job = files.convert_settings(given, JobFile, source=source)
    privacy = asdict(job.privacy) | {"epsilon": job.privacy.epsilon if epsilon is None else epsilon}
    job = replace(job, privacy=files.convert_settings(privacy, PrivacyTable, source=source))
    try:
        return job.job_config()
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
