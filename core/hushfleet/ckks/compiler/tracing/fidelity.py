"""Checking that what will be compiled computes the same function as the user's module.

Tracing runs `forward` once, on a proxy. It misses whatever a real tensor would do differently:
changes in place, tests of type, hooks, randomness and state. So both are run, and compared.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hushfleet.ckks import circuit
from hushfleet.ckks.compiler.tracing import reference
from hushfleet.ckks.domain import Domain
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import CompileError

# A difference below this share of max_error does not count.
NEGLIGIBLE_SHARE = 1 / 64
OWN_SAMPLE_ALONE = "Each output must depend on its own sample alone, with no batch statistics."
_RANGE_ROWS = 16
# A full batch is tried with at most this many input values, which bounds the memory.
_BATCH_VALUES = 2**20
# Two orders of the same arithmetic differ by this share of the outputs, in double precision.
_DOUBLE_ROUNDING = 1e-9
# In a lower precision, they may differ by this many times the rounding that was measured.
_ROUNDING_MARGIN = 8


class Mismatch(CompileError):
    """A plan would not compute the module's function. A looser max_error is no remedy."""


@dataclass(frozen=True)
class Comparison:
    """The user's module, and what is to be compiled in its place."""

    module: nn.Module
    substitute: nn.Module  # in double precision
    name: str  # of the substitute, for errors
    max_error: float

    def checked_outputs(self, samples: Floats, domain: Domain, batch: int) -> Floats:
        """Return the module's outputs on the samples, or raise if the substitute differs from it.

        They are compared on the samples, across the input range, and at several batch sizes.
        """
        precise = reference.in_double(self.module)
        range_rows = _across_range(domain).reshape(-1, *samples.shape[1:])
        with torch.random.fork_rng(devices=[]):
            found = [self._compare(precise, x, "on the samples") for x in circuit.chunks(samples)]
            self._compare(precise, range_rows, "inside input_range")
            for x in (samples[:_RANGE_ROWS], range_rows):
                self._compare_with_original(x)
            self._compare_batch_sizes(
                precise, np.concatenate([samples[:_RANGE_ROWS], range_rows]), batch
            )
        return np.concatenate(found)

    def _compare(self, precise: nn.Module, x: Floats, where: str) -> Floats:
        """Return the outputs of the module's copy as [sample, value], if the substitute agrees."""
        # At least two rows, since `squeeze` would drop a lone row's axis.
        rows = np.resize(x, (max(len(x), 2), *x.shape[1:]))
        substituted = reference.outputs(self.substitute, rows)
        expected = reference.outputs(precise, rows)
        if expected.shape[:1] != rows.shape[:1]:
            raise Mismatch("the module mixes samples, or moves them off axis 0")
        if self._gap(reference.outputs(precise, rows), expected):
            raise Mismatch(
                "the module gives different outputs for the same input",
                "In evaluation mode it must draw no random numbers, and keep no state. "
                "Pass training=self.training to a functional dropout.",
            )
        if substituted.shape != expected.shape:
            raise Mismatch(
                f"{self.name} gives shape {substituted.shape}, and the module {expected.shape}",
                _suspects(precise, rows),
            )
        if gap := self._gap(expected, substituted):
            raise Mismatch(
                f"{self.name} differs from the module by {gap:.2g} {where}",
                _suspects(precise, rows),
            )
        return expected[: len(x)].reshape(len(x), -1)

    def _compare_with_original(self, x: Floats) -> None:
        """Call the very module that was given, in its own precision, since a copy may differ."""
        like = reference.input_like(self.module)
        try:
            with reference.evaluating(self.module):
                expected = reference.outputs(self.module, x, like)
            rounded = reference.outputs(copy.deepcopy(self.substitute).to(like), x, like)
        except CompileError:  # it mixes precisions, and runs only as its copy does
            return
        rounding = _largest(rounded - reference.outputs(self.substitute, x))
        rounding += torch.finfo(like.dtype).eps * _largest(rounded)
        if gap := self._gap(expected, rounded, allowed=_ROUNDING_MARGIN * rounding):
            raise Mismatch(
                f"the module differs by {gap:.2g} from its own copy in double precision",
                "Its outputs must not depend on its dtype, on state, or on a hook that tells a "
                "layer from its copy.",
            )

    def _compare_batch_sizes(self, precise: nn.Module, x: Floats, batch: int) -> None:
        """Refuse a module whose output for a row depends on the rows beside it."""
        together = reference.outputs(precise, x).reshape(len(x), -1)
        full = min(batch, max(1, _BATCH_VALUES // x[0].size))
        for size in sorted({1, 2, full}):
            chosen = np.arange(size) % len(x)
            try:
                found = reference.outputs(precise, x[chosen])
            except CompileError:  # nobody can call it with this many rows
                continue
            if self._gap(found, together[chosen]):
                raise Mismatch(
                    f"the module mixes samples: a batch of {size} and one of {len(x)} give "
                    "different outputs for the same row",
                    OWN_SAMPLE_ALONE,
                )

    def _gap(self, found: Floats, expected: Floats, allowed: float = 0) -> float:
        """Return the largest difference, or 0 if it is negligible.

        Where the expected value is not finite there is nothing to compare with.
        """
        if found.size != expected.size:
            return math.inf
        finite = np.isfinite(expected)
        differences = np.abs(found.reshape(expected.shape)[finite] - expected[finite])
        gap = float(np.nan_to_num(differences, nan=math.inf, posinf=math.inf).max(initial=0))
        allowed += NEGLIGIBLE_SHARE * self.max_error + _DOUBLE_ROUNDING * _largest(expected)
        return gap if gap > allowed else 0


def _largest(values: Floats) -> float:
    """Return the largest magnitude among the finite values."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _across_range(domain: Domain) -> Floats:
    """Return inputs within the domain's ranges: both ends, random corners, and points between."""
    rng = np.random.default_rng(0)
    shape = _RANGE_ROWS // 2, len(domain.lows)
    corners = np.where(rng.integers(2, size=shape), domain.highs, domain.lows)
    between = rng.uniform(domain.lows, domain.highs, shape)
    return np.vstack([domain.lows, domain.highs, corners, between])


def _suspects(module: nn.Module, x: Floats) -> str:
    """Return a hint that lists what this module does that tracing can miss."""
    with _InPlaceWatch() as watch:
        reference.outputs(module, x)
    suspects = []
    if watch.names:
        suspects.append(
            f"it works in place ({', '.join(sorted(watch.names))}), which fails on a tensor that "
            "has another name, a view or a clone, so write `h = h * g` for `h *= g`"
        )
    for path, layer in module.named_modules():
        label = f"layer {path!r}" if path else "it"
        if layer._forward_hooks or layer._forward_pre_hooks:
            suspects.append(f"{label} has a hook, whose work belongs in a layer of its own")
        if "forward" in vars(layer):
            suspects.append(f"{label} has had its forward replaced, so make it a subclass")
    suspects.append("`forward` may branch on a tensor's type, and the tracer passes it a proxy")
    return f"Likely causes: {'; '.join(suspects)}."


class _InPlaceWatch(TorchFunctionMode):
    """Notes the name of each operation that changes a tensor in place."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        versions = [tensor._version for tensor in tensors if not tensor.is_inference()]
        result = func(*args, **(kwargs or {}))
        if versions != [tensor._version for tensor in tensors if not tensor.is_inference()]:
            self.names.add(func.__name__)
        return result
