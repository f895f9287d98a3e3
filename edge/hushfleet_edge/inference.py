"""The device stage, in ONNX Runtime."""

import numpy as np
import onnxruntime

from hushfleet.arrays import Floats
from hushfleet.release import Release


class DeviceStage:
    def __init__(self, release: Release) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            release.device_stage, options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, windows: Floats) -> tuple[Floats, Floats]:
        """Scaled [window, channel, step] -> latents, and local scores."""
        latents, scores = self._session.run(
            ["latents", "scores"], {"windows": np.ascontiguousarray(windows)}
        )
        return latents.clip(-1, 1), scores  # its fast tanh can overshoot by a rounding error
