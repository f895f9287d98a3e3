"""A release: one signed, versioned file with all that devices, the cloud and readers need."""

import numpy as np

from hushfleet.access.bundles import Credentials
from hushfleet.arrays import Floats
from hushfleet.ckks.plan import Plan
from hushfleet.data.schema import Scaling
from hushfleet.errors import IntegrityError
from hushfleet.formats import Document
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet.models.settings import Recipe
from hushfleet_protos.releases_pb2 import ReleaseQuery


class Release(Document, frozen=True):
    KIND = "release"

    version: int
    recipe: Recipe
    scaling: Scaling
    device_stage: bytes  # ONNX
    weights: bytes  # safetensors, for the whole model
    plan: Plan  # the cloud stage

    @property
    def windows_per_request(self) -> int:
        return self.plan.contract.reply.shape[-1]

    def verdicts(self, scores: Floats) -> list[tuple[str, float]]:
        """[window, class] -> each window's likeliest class, and its probability."""
        confidence = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1, dtype=np.float64)
        names = np.array(self.recipe.data.class_names, object)[scores.argmax(1)]
        return list(zip(names, confidence.round(3).tolist(), strict=True))


def fetch(cloud: Link, credentials: Credentials, version: int) -> tuple[Release, bytes]:
    """Return the release, and the signed bytes that it was verified from."""
    signed = cloud.releases.Fetch(ReleaseQuery(version=version), timeout=CALL_TIMEOUT_S).release
    release = credentials.from_owner(Release, signed)
    if release.version != version:
        raise IntegrityError(f"the cloud sent release {release.version} in place of {version}")
    return release, signed
