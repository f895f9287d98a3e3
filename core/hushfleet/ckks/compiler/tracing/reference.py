"""Calling the user's module, whose outputs are what a plan must give."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import CompileError, Error


class InDouble(TorchFunctionMode):
    """Runs in double precision a module that casts to single, or has constants in it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.float:
            func = Tensor.double
        elif any(isinstance(a, Tensor) and a.dtype == torch.float64 for a in tree_leaves(args)):
            args, kwargs = tree_map_only((Tensor, torch.dtype), _promoted, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _promoted(argument: Tensor | torch.dtype) -> Tensor | torch.dtype:
    if isinstance(argument, Tensor):
        return argument.double() if argument.dtype == torch.float32 else argument
    return torch.float64 if argument == torch.float32 else argument


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module whose `forward` can be traced, or raise if there is none."""
    if isinstance(module, torch.jit.ScriptModule):
        raise CompileError(
            "a TorchScript module cannot be traced",
            "Pass the torch.nn.Module that it was made from.",
        )
    if not isinstance(module, nn.Module):
        raise CompileError(
            f"the model must be a torch.nn.Module, not {type(module).__name__}",
            "For a saved model, build its module and load its weights. ONNX is not read.",
        )
    wraps = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(module.get_submodule("module")) if wraps else module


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
        with InDouble() if like is None else contextlib.nullcontext():
            y = module(rows if like is None else rows.to(like))
    except Error:
        raise
    except Exception as error:
        raise CompileError(f"the module fails on samples of this shape: {error}") from None
    if not isinstance(y, Tensor):
        raise CompileError("the module must return one tensor that depends on its input")
    return y.detach().to("cpu", torch.float64, copy=True).numpy()


def rows_of(module: nn.Module, x: Floats) -> Floats:
    """Return the outputs as [sample, value]. It takes two rows or more, which `squeeze` keeps."""
    rows = np.resize(x, (max(len(x), 2), *x.shape[1:]))
    return outputs(module, rows)[: len(x)].reshape(len(x), -1)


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
