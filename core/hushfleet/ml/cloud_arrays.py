"""The cloud stage in NumPy, for a device, which has no PyTorch."""

import numpy as np
import safetensors.numpy

from hushfleet.ml.config import JobConfig
from hushfleet.support.arrays import Floats

# The stage starts as a moving average in which each window counts this much of the next.
FADE = 0.4


class PlainCloudStage:
    """Computes what `cloud_stage.CloudStage` does, from a model's stored weights."""

    def __init__(self, job_config: JobConfig, weights: bytes) -> None:
        self._blocks = job_config.model.cloud_blocks
        self._kernel = job_config.cloud_kernel
        named = safetensors.numpy.load(weights).items()
        self._weights = {n: w.astype(np.float64) for n, w in named if n.startswith("cloud.")}

    def __call__(self, latents: Floats) -> Floats:
        """[latent, context + step] -> [step, score]"""
        x = latents
        for block in range(self._blocks):
            dilation = self._kernel**block
            square = self._convolve(x, f"{block}.inner", dilation) ** 2
            x = self._convolve(x, f"{block}.linear", dilation) + self._convolve(
                square, f"{block}.outer"
            )
        return self._convolve(x, str(self._blocks)).T

    def _convolve(self, x: Floats, name: str, dilation: int = 1) -> Floats:
        weight = self._weights[f"cloud.{name}.weight"]  # [output, input, tap]
        steps = x.shape[1] - dilation * (weight.shape[2] - 1)
        taps = np.stack([x[:, t * dilation :][:, :steps] for t in range(weight.shape[2])], axis=1)
        depthwise = weight.shape[1] != len(x)
        total = np.einsum("oit,ots->os" if depthwise else "oit,its->os", weight, taps)
        return np.asarray(total + self._weights[f"cloud.{name}.bias"][:, None])
