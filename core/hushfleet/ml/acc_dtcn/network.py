"""ACC-DTCN: a cascade of residual blocks of dilated causal convolutions, split at a latent.

window -> Encoder -> latent in [-1, 1] -+-> head        the device's answer
                                        +-> Decoder     the window again
                                        +-> CloudStage  the cloud's answer, from many latents
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushfleet.ml.config import JobConfig

# The encoder takes a window in at most this many patches, so a longer window costs little more.
PATCHES = 32
# The latent is read from this many stretches of the window, which keeps the signal's phase.
STRETCHES = 4
# The cloud stage starts as a moving average in which each window counts this much of the next.
FADE = 0.4


def _steady_output(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """Return [window, channel]: a convolution's output once its input has stopped changing."""
    weight = conv.weight.sum(2)
    return functional.linear(x, weight if conv.groups == 1 else weight[:, 0].diag(), conv.bias)


class CausalConv(nn.Conv1d):
    """A convolution whose output at a step reads only that step and earlier ones."""

    def forward(self, input: Tensor) -> Tensor:
        if self.kernel_size == (1,):  # a table's, where a convolution would be mostly overhead
            return _steady_output(self, input[..., 0])[..., None]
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


class Decoder(nn.Sequential):
    """[window, latent] -> [window, channel, step]: a few points, joined by straight lines."""

    def __init__(self, job_config: JobConfig) -> None:
        channels = len(job_config.data.channels)
        window = job_config.data.window
        hidden = 2 * job_config.model.filters
        points = min(window, PATCHES // 2)
        super().__init__(
            nn.Linear(job_config.model.latent, hidden),
            nn.ReLU(),
            nn.Linear(hidden, channels * points),
            nn.Unflatten(1, (channels, points)),
            nn.Upsample(window, mode="linear"),
        )


class CloudBlock(nn.Module):
    """A residual block of sums and one square, which is all that CKKS can compute."""

    def __init__(self, width: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.linear = nn.Conv1d(width, width, kernel, dilation=dilation, groups=width)
        self.inner = nn.Conv1d(width, width, kernel, dilation=dilation)
        self.outer = nn.Conv1d(width, width, 1)
        fading = FADE ** (dilation * torch.arange(kernel).flip(0))
        with torch.no_grad():
            self.linear.weight.copy_(fading / fading.sum())
            self.outer.weight.mul_(0.1)
            for bias in (self.linear.bias, self.outer.bias):
                assert bias is not None
                bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear(x) + self.outer(self.inner(x) ** 2)
        return y

    def steady(self, x: Tensor) -> Tensor:
        """Return the block's output for an input that does not change over time."""
        return _steady_output(self.linear, x) + _steady_output(
            self.outer, _steady_output(self.inner, x) ** 2
        )


class CloudStage(nn.Sequential):
    """[sequence, latent, context + step] -> [sequence, class, step]

    Nothing is padded: the context comes with the input, so an answer is the same wherever a
    stream is cut into requests.
    """

    def __init__(self, job_config: JobConfig) -> None:
        width = job_config.model.latent
        kernel = job_config.cloud_kernel
        super().__init__(
            *(CloudBlock(width, kernel, kernel**i) for i in range(job_config.model.cloud_blocks)),
            nn.Conv1d(width, job_config.data.outputs, 1),
        )

    def description(self) -> str:
        """Return the stage's layers and their shapes as text.

        Stored tuned plans are matched by a digest of this text, so it must never change. It is
        written out here so that it depends neither on these classes' names nor on PyTorch's `repr`.
        """
        *blocks, last = self
        lines = ["CloudStage("]
        for index, block in enumerate(blocks):
            lines.append(f"  ({index}): CloudBlock(")
            for name, conv in zip(("linear", "inner", "outer"), block.children(), strict=True):
                lines.append(f"    ({name}): {_describe(cast(nn.Conv1d, conv))}")
            lines.append("  )")
        lines += [f"  ({len(blocks)}): {_describe(cast(nn.Conv1d, last))}", ")"]
        return "\n".join(lines)


def _describe(conv: nn.Conv1d) -> str:
    text = f"{conv.in_channels}, {conv.out_channels}, kernel_size={conv.kernel_size}, stride=(1,)"
    if conv.dilation != (1,):
        text += f", dilation={conv.dilation}"
    if conv.groups != 1:
        text += f", groups={conv.groups}"
    return f"Conv1d({text})"


class Network(nn.Module):
    """The whole model. Its attributes' names are the keys of stored weights."""

    def __init__(self, job_config: JobConfig) -> None:
        super().__init__()
        self.job_config = job_config
        self.encoder = Encoder(job_config)
        self.head = nn.Linear(job_config.model.latent, job_config.data.outputs)
        self.decoder = Decoder(job_config)
        self.cloud = CloudStage(job_config)
        self.copy_head_to_cloud()

    def copy_head_to_cloud(self) -> None:
        """End the cloud stage in a copy of the head, so that it refines the device's answer."""
        head = {"weight": self.head.weight[..., None], "bias": self.head.bias}
        self.cloud[-1].load_state_dict(head)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each window's latent, its scores and, for training, its reconstruction error."""
        latents = self.encoder(windows)
        errors = (self.decoder(latents) - windows).square().mean((1, 2))
        return latents, self.head(latents), errors

    def cloud_scores_if_steady(self, latents: Tensor) -> Tensor:
        """[window, latent] -> [window, class], as if each latent filled its whole context."""
        *blocks, last = self.cloud
        for block in blocks:
            latents = cast(CloudBlock, block).steady(latents)
        return _steady_output(cast(nn.Conv1d, last), latents)

    def cloud_scores(self, latents: Tensor) -> Tensor:
        """[window, latent] -> [window, class], for a stream that starts from a blank context."""
        if not self.job_config.context:
            return self.cloud_scores_if_steady(latents)
        scores: Tensor = self.cloud(functional.pad(latents.T, (self.job_config.context, 0))[None])
        return scores[0].T
