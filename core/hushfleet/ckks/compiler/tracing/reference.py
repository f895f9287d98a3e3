"""Calling the user's module, whose outputs are what a plan must give."""

import contextlib
import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import CompileError, Error


def in_double(module: nn.Module) -> nn.Module:
    """Return a copy of the module on the CPU, in evaluation mode and double precision."""
    try:
        # Pruning and weight normalisation keep a computed weight, which torch refuses to copy.
        computed = {
            id(value): value.detach().clone()
            for layer in module.modules()
            for value in vars(layer).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        precise = copy.deepcopy(module, computed).cpu().double()
        precise.eval()
    except Exception as error:
        raise CompileError(
            f"the module cannot be copied: {error}",
            "It must be a torch.nn.Module that copy.deepcopy can copy.",
        ) from None
    return precise


def input_like(module: nn.Module) -> Tensor:
    """Return an empty tensor with the precision and the device of the module's weights."""
    weights = itertools.chain(module.parameters(), module.buffers())
    return next((w for w in weights if w.is_floating_point()), torch.empty(0)).new_empty(0)


@torch.no_grad()
def outputs(module: nn.Module, x: Floats, like: Tensor | None = None) -> Floats:
    """Call the module on a copy of x, in double precision unless `like` has another."""
    rows = torch.tensor(x)
    try:
        y = module(rows if like is None else rows.to(like))
    except Error:
        raise
    except Exception as error:
        raise CompileError(f"the module fails on samples of this shape: {error}") from None
    if not isinstance(y, Tensor):
        raise CompileError("the module must return one tensor that depends on its input")
    return y.detach().to("cpu", torch.float64, copy=True).numpy()


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode, and afterwards give each layer its own mode back."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        module.train(modes[module])  # a layer may override this, to undo what `eval` did
        for layer, mode in modes.items():
            layer.training = mode
