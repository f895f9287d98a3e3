"""A job's TOML file: its tables, with their limits and today's defaults.

These classes are never stored. `job_config` turns them into what the owner signs, so a default,
a limit or a key can change here without changing what any stored job or release means.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, replace

from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.schema import Forecast, Scaling, Schema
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
MAX_LATENT = 128
RELEASE = "release"  # as `weights`: those of the release in use


class ForecastTable(TomlTable, frozen=True):
    channel: str
    rows: Annotated[int, Meta(ge=1, le=100_000)]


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
    forecast: ForecastTable | None = None

    def signed(self) -> Schema:
        if not self.forecast:
            return Schema(**asdict(self))
        if self.label or self.classes or self.window == 1:
            raise ValueError("a forecast has no label or classes, and a window of over one row")
        forecast = Forecast(**asdict(self.forecast))
        ranges = dict(self.ranges)
        if forecast.channel in ranges:
            ranges[forecast.name] = ranges[forecast.channel]
        implied = replace(self, label=forecast.name, regression=True, ranges=ranges, forecast=None)
        return replace(implied.signed(), forecast=forecast)


class ScalingTable(TomlTable, frozen=True):
    """A pretrained model's own scaling."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    label_mean: float = 0
    label_deviation: float = 1

    def checked(self, schema: Schema) -> Scaling:
        if not len(self.mean) == len(self.deviation) == len(schema.channels):
            raise ValueError("[model.scaling] needs a mean and a deviation for each channel")
        scaling = Scaling(**asdict(self))
        if schema.forecast:
            place = schema.channels.index(schema.forecast.channel)
            scaling = replace(
                scaling, label_mean=self.mean[place], label_deviation=self.deviation[place]
            )
        mean, deviation = scaling.columns(regression=True)
        if not (np.isfinite([mean, deviation]).all() and (deviation > 0).all()):
            raise ValueError("[model.scaling] needs finite means, and deviations above zero")
        return scaling


@dataclass(frozen=True)
class ModelSource:
    """What the owner brings to a job. The cloud reads the signed settings, but none of this."""

    module: object = None  # "FILE:CLASS", or an nn.Module
    latent_from: str | None = None
    weights: object = None  # a path, RELEASE, or a state_dict
    scaling: Scaling | None = None
    raw: bool = False  # whether the module takes readings in their own units
    folder: Path = Path()  # that the paths start from
    cloud_model: str = ""  # the name of the one that the job trains, if it does
    on_release: int | None = None  # whose latents that reads, if not the fleet's release's


NOTHING_BROUGHT = ModelSource()


class ModelTable(TomlTable, frozen=True):
    filters: Annotated[int, Meta(ge=4, le=256)] = 32
    blocks: Annotated[int, Meta(ge=1, le=8)] = 3
    latent: Annotated[int, Meta(ge=2, le=MAX_LATENT)] = 16
    cloud_blocks: Annotated[int, Meta(ge=1, le=3)] = 2
    cloud_kernel: Annotated[int, Meta(ge=1, le=5)] = 4
    features: bool = True
    augment: bool | None = None
    module: Any = None
    latent_from: str | None = None
    weights: Any = None
    scaling: ScalingTable | Literal["raw"] | None = None

    def signed(self) -> ModelConfig:
        own = self.module is not None
        return ModelConfig(
            filters=self.filters,
            blocks=self.blocks,
            latent=self.latent,
            cloud_blocks=self.cloud_blocks,
            cloud_kernel=self.cloud_kernel,
            features=self.features and not own,
            augment=not own if self.augment is None else self.augment,
            module=own,
        )

    def source(self, schema: Schema, folder: Path) -> ModelSource:
        raw = self.scaling == "raw"
        if self.module is None and (self.latent_from or raw):
            raise ValueError('`latent_from` and scaling = "raw" need a `module`')
        scaling = self.scaling.checked(schema) if isinstance(self.scaling, ScalingTable) else None
        if raw:
            if absent := [name for name in schema.scaled_columns if name not in schema.ranges]:
                names = ", ".join(absent[:8])
                raise ValueError(f'scaling = "raw" needs the [data.ranges] of {names}')
            scaling = Scaling.from_ranges(schema)
        return ModelSource(self.module, self.latent_from, self.weights, scaling, raw, folder)


class TrainingTable(TomlTable, frozen=True):
    rounds: Annotated[int, Meta(ge=0, le=10_000)] = 30
    steps: Annotated[int, Meta(ge=1, le=100_000)] = 16
    batch: Annotated[int, Meta(ge=1, le=4096)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 0.004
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
        data = self.data.signed()
        model = self.model.signed()
        if self.model.augment is None and data.regression and not data.is_table:
            model = replace(model, augment=False)  # a number often lies in the gain or the offset
        return job_config_for(data, model, self.training.signed(), self.privacy.signed())


def job_config_for(
    data: Schema,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    privacy: PrivacyConfig | None = None,
) -> JobConfig:
    """Return a job config with today's defaults for the parts that are not given."""
    model = model or ModelTable().signed()
    if data.forecast:  # its cloud stage passes the device's answer on
        model = replace(model, features=False, augment=False, cloud_blocks=1, cloud_kernel=1)
    return JobConfig(
        data=data,
        model=model,
        training=training or TrainingTable().signed(),
        privacy=privacy or PrivacyTable().signed(),
    )


def read(
    given: Path | Mapping[str, Any], *, epsilon: float | None = None, module: object = None
) -> tuple[JobConfig, ModelSource]:
    """Read a job's file, or its tables as a dict. The keywords take the place of the job's own."""
    if isinstance(given, Path):
        source = str(given)
        job = files.read_settings(given, JobFile)
    else:
        source = "the job"
        job = files.convert_settings(given, JobFile, source=source)
    privacy = asdict(job.privacy) | {"epsilon": job.privacy.epsilon if epsilon is None else epsilon}
    job = replace(job, privacy=files.convert_settings(privacy, PrivacyTable, source=source))
    if module is not None:
        job = replace(job, model=replace(job.model, module=module))
    try:
        job_config = job.job_config()
        folder = given.parent if isinstance(given, Path) else Path()
        return job_config, job.model.source(job_config.data, folder)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
