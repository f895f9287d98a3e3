"""An owner's own module over latents, in the form that runs on stored requests."""

import copy

import torch
from torch import Tensor, nn

from hushfleet.support.errors import CompileError


class OnRequests(nn.Module):
    """[sequence, latent, context + window] -> [sequence, output, window]"""

    def __init__(self, module: nn.Module, *, unread: int, outputs: int) -> None:
        super().__init__()
        self.module = module
        self.outputs = outputs
        self._unread = unread  # steps of the context that are further back than the module reads

    def forward(self, steps: Tensor) -> Tensor:
        outputs: Tensor = self.module(steps[:, :, self._unread :])
        return outputs


@torch.no_grad()
def on_requests(module: nn.Module, *, latent: int, context: int) -> OnRequests:
    """Adapt a module that reads one latent, or a sequence of them by unpadded convolutions."""
    module = copy.deepcopy(module).float().eval()
    steps = torch.rand(2, latent, 4 * context + 8, generator=torch.Generator().manual_seed(0))
    if (of_one := _outputs(module, steps[:, :, 0], axes=2)) is not None:
        module = _along_time(module)
        found = _outputs(module, steps, axes=3)
        if found is None or not torch.allclose(found[:, :, 0], of_one, rtol=1e-3, atol=1e-4):
            raise CompileError(
                "the module cannot be run on many windows at once",
                "Build it of nn.Linear layers and elementwise steps, or else of nn.Conv1d.",
            )
    if (outputs := _outputs(module, steps, axes=3)) is None:
        raise CompileError(
            "the module does not take latents",
            f"It must map [batch, {latent}] to [batch, output], or [batch, {latent}, step] to "
            "[batch, output, step].",
        )
    reach = steps.shape[2] - outputs.shape[2]
    if not 0 <= reach <= context:
        raise CompileError(
            f"each of the module's answers rests on {reach + 1} windows, and a request has room "
            f"for {context + 1}",
            "Use shorter kernels or smaller dilations, and a stride of one.",
        )
    return OnRequests(module, unread=context - reach, outputs=outputs.shape[1])


def _outputs(module: nn.Module, inputs: Tensor, axes: int) -> Tensor | None:
    """Return the module's outputs, or None unless it takes these inputs and keeps their axes."""
    try:
        outputs = module(inputs.clone())
    except (RuntimeError, ValueError, IndexError):
        return None
    fits = isinstance(outputs, Tensor) and outputs.ndim == axes and len(outputs) == len(inputs)
    return outputs if fits else None


def _along_time(module: nn.Module) -> nn.Module:
    """Replace each linear layer by the convolution that applies it to every step."""
    if not isinstance(module, nn.Linear):
        for name, child in module.named_children():
            setattr(module, name, _along_time(child))
        return module
    conv = nn.Conv1d(module.in_features, module.out_features, 1, bias=module.bias is not None)
    conv.weight = nn.Parameter(module.weight[..., None])
    conv.bias = module.bias
    return conv
