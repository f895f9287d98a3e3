"""A release: one signed, versioned file with all that devices, the cloud and readers need."""

from typing import Self

import numpy as np
from msgspec import field

from hushfleet.access.bundles import Credentials
from hushfleet.ckks.plan import Plan
from hushfleet.data.schema import Scaling
from hushfleet.job import RoundReport, TrainedModel
from hushfleet.ml.config import JobConfig
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document

Verdict = tuple[str | float, float | None]  # a class and its confidence, or a value and None


class Release(Document, frozen=True):
    KIND = "release"

    version: int
    job_config: JobConfig = field(name="recipe")
    scaling: Scaling
    device_stage: bytes  # ONNX
    weights: bytes  # safetensors, for the whole model
    plan: Plan  # the cloud stage
    # A window whose reconstruction error is above this is unlike the training data.
    anomaly_threshold: float | None = None
    rounds: tuple[RoundReport, ...] = ()

    @classmethod
    def of(cls, version: int, model: TrainedModel, device_stage: bytes, plan: Plan) -> Self:
        return cls(
            version=version,
            job_config=model.job_config,
            scaling=model.scaling,
            device_stage=device_stage,
            weights=model.weights,
            plan=plan,
            anomaly_threshold=model.anomaly_threshold,
            rounds=model.rounds,
        )

    @property
    def rate(self) -> float | None:
        """The rows a second that the model was trained on, if that is known."""
        return self.job_config.data.rate or self.scaling.rate

    @property
    def windows_per_request(self) -> int:
        return self.plan.contract.reply.shape[-1]

    def verdicts(self, scores: Floats) -> list[Verdict]:
        """Return each window's likeliest class and its probability, or a regression's value."""
        if self.job_config.data.regression:
            values = scores[:, 0].astype(np.float64) * self.scaling.label_deviation
            return [(value, None) for value in (values + self.scaling.label_mean).tolist()]
        confidence = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1, dtype=np.float64)
        names = np.array(self.job_config.data.class_names, object)[scores.argmax(1)]
        return list(zip(names, confidence.round(3).tolist(), strict=True))


def verified(signed: bytes, credentials: Credentials, version: int) -> Release:
    """Return the release in these bytes, if the owner signed it and it is the one asked for."""
    release = credentials.from_owner(Release, signed)
    if release.version != version:
        raise IntegrityError(f"the cloud sent release {release.version} in place of {version}")
    return release


def misfit(newer: Release, older: Release) -> str | None:
    """Say why a release cannot run on the latents that an older one made, or None if it can."""
    if (newer.device_stage, newer.scaling) != (older.device_stage, older.scaling):
        return "its device stage differs, so its latents mean something else"
    if newer.plan.contract != older.plan.contract:
        return "its CKKS parameters differ"
    return None
