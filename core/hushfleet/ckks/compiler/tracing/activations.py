"""Activations as Chebyshev series, fitted over every value that an input in range can produce."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import fft

from hushfleet.ckks.compiler.tracing.builder import Builder, Value
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import CompileError

MAX_DEGREE = 511
_POINTS = 8 * (MAX_DEGREE + 1)
# Noise may push a value a little past its range, and a series grows fast outside its interval.
_WIDEN = 1.02


def approximate(
    builder: Builder, x: Value, function: Callable[[Floats], Floats], tolerance: float, name: str
) -> Value:
    """The function of x within the tolerance, with an interval and a series for each element."""
    low, high = builder.range_of(x)
    middle = (low + high) / 2
    radius = np.maximum((high - low) / 2 * _WIDEN, 2**-10)
    intervals, which = np.unique([middle, radius], axis=1, return_inverse=True)
    nodes = np.cos(np.pi * (np.arange(_POINTS) + 0.5) / _POINTS)
    exact = function(intervals[0] + np.outer(nodes, intervals[1]))
    series = fft.dct(exact, axis=0) / _POINTS

    for terms in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, MAX_DEGREE + 1):
        fitted = fft.idct(series[:terms], n=_POINTS, axis=0) * _POINTS
        if (error := np.abs(fitted - exact).max()) <= tolerance:
            break
    else:
        # A corner's error falls only as fast as the degree rises, and a smooth curve's far faster.
        halved = fft.idct(series[: terms // 2], n=_POINTS, axis=0) * _POINTS
        has_corner = np.abs(halved - exact).max() < 3 * error and error < 0.01 * radius.max()
        smoother = "a smooth activation (GELU, SiLU, tanh) or " if has_corner else ""
        raise CompileError(
            f"layer {name!r} has no polynomial close enough for max_error: over its range "
            f"[{low.min():.3g}, {high.max():.3g}], degree {MAX_DEGREE} is off by {error:.2g}",
            "Raise max_error, narrow the inputs that it takes, run the layer on the device, or "
            f"train with {smoother}a polynomial (x * x).",
        )
    series[0] /= 2
    unit = x.scaled(1 / radius, -middle / radius)
    unit.name = name
    result = _evaluate(builder, unit, series[:terms, which], name)
    result.low = np.maximum(result.low, exact.min(0)[which] - 2 * tolerance)
    result.high = np.minimum(result.high, exact.max(0)[which] + 2 * tolerance)
    return result


def _evaluate(builder: Builder, x: Value, series: Floats, name: str) -> Value:
    """Paterson and Stockmeyer's method: about 2 sqrt(degree) products, at logarithmic depth."""
    if len(series) > 2:
        builder.settle(x)
    baby_terms = max(2, 1 << (len(series) - 1).bit_length() // 2)

    @functools.cache
    def chebyshev(n: int) -> Value:
        """T(a + b) = 2 T(a) T(b) - T(a - b)"""
        if n == 1:
            return x
        twice = builder.multiply(chebyshev(n - n // 2), chebyshev(n // 2), name)
        t = twice.scaled(2) + x.scaled(-1) if n % 2 else twice.scaled(2, -1)
        t.low, t.high = t.low.clip(min=-1), t.high.clip(max=1)
        return t

    def total(c: Floats) -> Value:
        if len(c) <= baby_terms:
            terms = (chebyshev(n).scaled(c[n]) for n in range(2, len(c)))
            return sum(terms, x.scaled(c[1], c[0]))
        # Divide by T(n), using T(n + k) = 2 T(n) T(k) - T(n - k).
        n = 1 << (len(c) - 1).bit_length() - 1
        quotient = 2 * c[n:]
        remainder = c[:n].copy()
        quotient[0] /= 2
        remainder[n - 1 : 2 * n - len(c) : -1] -= c[n + 1 :]
        if len(quotient) == 1:
            return total(remainder) + chebyshev(n).scaled(quotient[0])
        return total(remainder) + builder.multiply(chebyshev(n), total(quotient), name)

    return total(series)
