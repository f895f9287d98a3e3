"""ACC-DTCN: a cascade of residual blocks of dilated causal convolutions, and a linear head."""

import math

from torch import Tensor, nn
from torch.nn import functional

from hushfleet.ml.cloud_stage import steady_output
from hushfleet.ml.config import JobConfig
from hushfleet.ml.split_model import SplitModel

# The encoder takes a window in at most this many patches, so a longer window costs little more.
PATCHES = 32
# The latent is read from this many stretches of the window, which keeps the signal's phase.
STRETCHES = 4


class CausalConv(nn.Conv1d):
    """A convolution whose output at a step reads only that step and earlier ones."""

    def forward(self, input: Tensor) -> Tensor:
        if self.kernel_size == (1,):  # a table's, where a convolution would be mostly overhead
            return steady_output(self, input[..., 0])[..., None]
        reach = self.dilation[0] * (self.kernel_size[0] - 1)
        return super().forward(functional.pad(input, (reach, 0)))


class DeviceBlock(nn.Module):
    """A residual block of the encoder."""

    def __init__(self, filters: int, kernel: int, dilation: int) -> None:
        super().__init__()
        # Not BatchNorm: its running statistics do not average across devices.
        self.branch = nn.Sequential(
            nn.GroupNorm(1, filters),
            CausalConv(filters, filters, kernel, dilation=dilation),
            nn.ReLU(),
            CausalConv(filters, filters, kernel, dilation=dilation),
            nn.ReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.branch(x)
        return x + branch


class Encoder(nn.Sequential):
    """[window, channel, step] -> [window, latent]"""

    def __init__(self, job_config: JobConfig) -> None:
        data = job_config.data
        shape = job_config.model
        stretches = min(STRETCHES, data.window)
        patch = math.ceil(data.window / PATCHES)
        stretch = math.ceil(data.window / patch / stretches)
        kernel = min(2, data.window)
        super().__init__(
            nn.ConstantPad1d((stretches * stretch * patch - data.window, 0), 0),
            nn.Conv1d(len(data.channels), shape.filters, patch, stride=patch),
            *(DeviceBlock(shape.filters, kernel, 2**index) for index in range(shape.blocks)),
            nn.AvgPool1d(stretch),
            nn.Flatten(),
            nn.LayerNorm(shape.filters * stretches),
            nn.Linear(shape.filters * stretches, shape.latent),
            nn.Tanh(),
        )


class Network(SplitModel):
    """The encoder gives the latent, and the head the device's answer."""

    def __init__(self, job_config: JobConfig) -> None:
        super().__init__(job_config)
        self.encoder = Encoder(job_config)
        self.head = nn.Linear(job_config.model.latent, job_config.data.outputs)
        self.add_decoder_and_cloud_stage()

    def device_stage(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.encoder(windows)
        return latents, self.head(latents)

    def head_layer(self) -> tuple[Tensor, Tensor]:
        return self.head.weight, self.head.bias

    def to_onnx(self) -> bytes:
        from hushfleet.ml.acc_dtcn import onnx_graph  # a device that trains has no need of onnx

        return onnx_graph.device_stage(self.job_config, self.state_dict())
