"""Trying a release's device stage on this machine before it is used.

The trial runs on made-up windows. With real ones, its outcome would tell the cloud of the readings.
"""

import numpy as np

from hushfleet.data.schema import CLIP
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet.support.errors import InputError


def try_device_stage(release: Release) -> DeviceStage:
    """Load the release's device stage and return it, or raise InputError if it does not work."""
    schema = release.job_config.data
    sample = np.random.default_rng(0).normal(size=(4, len(schema.channels), schema.window))
    sample[0], sample[1], sample[2] = 0, CLIP, -CLIP
    try:
        stage = DeviceStage(release.device_stage)
        outputs = [stage(windows.astype(np.float32)) for windows in (sample, sample[:1])]
        latents, scores = outputs[0]
        release.verdicts(scores)
        release.scaling.apply(sample[0].T)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(f"its device stage does not run: {error}") from None
    if not all(np.isfinite(part).all() for output in outputs for part in output):
        raise InputError("its device stage gives values that are not finite")
    steps = release.job_config.context + release.windows_per_request
    if release.plan.contract.request.shape != (latents.shape[1], steps):
        raise InputError("its device stage does not fit its cloud stage")
    return stage
