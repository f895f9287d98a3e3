"""A release: one signed, versioned file, of which each role can open only the part that it needs.

The cloud reads the job's settings and the plan. Devices open all of it. Readers are sent another
signed release, which is inside the first: it has no weights, and opens to what decoding a reply
needs. Releases of Hushfleet 0.1.0 have no sealed part.

A version of a named cloud model is a release too, and takes its number from the same count. It has
no device stage, and devices are sent no more of it than readers are.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec import field
from msgspec.structs import replace

from hushfleet.access.abe import envelope
from hushfleet.access.bundles import Credentials
from hushfleet.ckks.plan import Plan
from hushfleet.data.schema import Scaling
from hushfleet.job import RoundReport, TrainedModel
from hushfleet.ml.config import JobConfig
from hushfleet.ml.normal import FleetNormal
from hushfleet.report import confidences
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import AccessDenied, IntegrityError
from hushfleet.support.formats import Document, Versioned
from hushfleet.support.hashing import digest

Verdict = tuple[str | float | None, float | None]  # a class and its confidence, or a value and None


class SealedPart(Versioned, frozen=True):
    """A release as one role may know it, encrypted. The signature around it says whose it is."""

    epoch: int  # of the key
    body: bytes
    latents_id: bytes  # of the release inside


class Release(Document, frozen=True):
    KIND = "release"
    VERSION = 2  # a member that reads only version 1 would take a sealed one for an empty model

    version: int
    job_config: JobConfig = field(name="recipe")
    scaling: Scaling
    device_stage: bytes  # ONNX
    weights: bytes  # safetensors, for the whole model
    plan: Plan  # the cloud stage
    # The reconstruction error above which a device of Hushfleet 0.1.0 raises an alert.
    anomaly_threshold: float | None = None
    rounds: tuple[RoundReport, ...] = ()
    normal: FleetNormal | None = None  # None if nothing was validated
    # As it is published, a release has these, and its model and statistics are blank.
    sealed: SealedPart | None = None
    for_readers: bytes = b""  # a signed release
    for_devices: bytes = b""  # the same, if this is a cloud model
    cloud_model: str = ""  # its name
    encoder_id: bytes = b""  # its `latents_id`, where it has no device stage to take that from

    @classmethod
    def of(cls, version: int, model: TrainedModel, device_stage: bytes, plan: Plan) -> Self:
        return cls(
            version=version,
            job_config=model.job_config,
            scaling=model.scaling,
            device_stage=device_stage,
            weights=model.weights,
            plan=plan,
            normal=model.normal,
            rounds=model.rounds,
        )

    @property
    def model(self) -> TrainedModel:
        """The model that an opened release holds, without the record of its training."""
        return TrainedModel(self.job_config, self.scaling, self.weights, (), normal=self.normal)

    def published(
        self, sign: Callable[[Document], bytes], *, epoch: int, device_key: bytes, reader_key: bytes
    ) -> bytes:
        """Return the release as the cloud is given it: sealed, and signed."""
        for_readers = self._as_readers_know_it()._sealed(epoch, reader_key)
        whole = replace(self._sealed(epoch, device_key), for_readers=sign(for_readers))
        if self.cloud_model:
            for_devices = self._as_readers_know_it()._sealed(epoch, device_key)
            whole = replace(whole, for_devices=sign(for_devices))
        return sign(whole)

    def opened(self, keys: Sequence[bytes]) -> "Release":
        """Return the part of a published release that these keys, by epoch, open."""
        if not self.sealed:
            return self
        if self.sealed.epoch >= len(keys):
            raise AccessDenied(
                f"this member has no key for release {self.version}",
                "The cloud has not passed on its newest config. Run `hushfleet renew`.",
            )
        return Release.from_bytes(envelope.decrypt(keys[self.sealed.epoch], self.sealed.body, b""))

    def _as_readers_know_it(self) -> "Release":
        """Leave out all that would let a reader work back from scores to latents or readings."""
        of_answers = Scaling(
            mean=(),
            deviation=(),
            label_mean=self.scaling.label_mean,
            label_deviation=self.scaling.label_deviation,
            rate=self.scaling.rate,
        )
        plan = replace(self.plan, circuit=b"")
        return replace(
            self,
            scaling=of_answers,
            device_stage=b"",
            weights=b"",
            plan=plan,
            normal=None,
            encoder_id=self.latents_id,
        )

    def _sealed(self, epoch: int, key: bytes) -> "Release":
        """Return a release that shows only what is named here, with this one sealed inside."""
        body = envelope.encrypt(key, self.to_bytes(), b"")
        return Release(
            version=self.version,
            job_config=self.job_config,
            scaling=Scaling(mean=(), deviation=()),
            device_stage=b"",
            weights=b"",
            plan=self.plan,
            sealed=SealedPart(epoch=epoch, body=body, latents_id=self.latents_id),
            cloud_model=self.cloud_model,
        )

    @property
    def latents_id(self) -> bytes:
        """A digest that two releases share if they make the same latents from the same readings."""
        if self.sealed:
            return self.sealed.latents_id
        if self.encoder_id:
            return self.encoder_id
        standardising = np.array([self.scaling.mean, self.scaling.deviation], "<f8")
        labels = np.array([self.scaling.label_mean, self.scaling.label_deviation], "<f8")
        return digest(self.device_stage, standardising.tobytes(), labels.tobytes())

    @property
    def rate(self) -> float | None:
        """The rows a second that the model was trained on, if that is known."""
        return self.job_config.data.rate or self.scaling.rate

    @property
    def windows_per_request(self) -> int:
        return self.plan.contract.reply.shape[-1]

    def verdicts(self, scores: Floats) -> list[Verdict]:
        """Return each window's likeliest class and its probability, or a regression's value."""
        if not self.job_config.data.label:
            return [(None, None)] * len(scores)
        if self.job_config.data.regression:
            return [(value, None) for value in self.scaling.label_values(scores[:, 0]).tolist()]
        names = np.array(self.job_config.data.class_names, object)[scores.argmax(1)]
        return list(zip(names, confidences(scores).round(3).tolist(), strict=True))


def verified(signed: bytes, credentials: Credentials, version: int) -> Release:
    """Return the release in these bytes, unopened, if the owner signed it as this version."""
    release = credentials.from_owner(Release, signed)
    if release.version != version:
        raise IntegrityError(f"the cloud sent release {release.version} in place of {version}")
    return release


def misfit(newer: Release, older: Release) -> str | None:
    """Say why a release cannot run on the latents that an older one made, or None if it can."""
    if newer.latents_id != older.latents_id:
        return "its device stage differs, so its latents mean something else"
    if newer.plan.contract.input_digest != older.plan.contract.input_digest:
        return "its CKKS parameters differ"
    if newer.job_config.context != older.job_config.context:
        return "its answers rest on another number of windows"
    return None
