"""The inner loops: quantiser, predictor and range coder.

Each `_code_` function both writes and reads. It takes the value to write, and returns the value
that it wrote or read, so the two directions cannot drift apart. All that the reader computes is
exact: integers, or floats that hold integers below 2^53, and at the end one IEEE product, quotient
and sum, which the writer has checked against the bound. So every processor gets the same values.

This is plain Python, which `compiled` hands to numba. It is one file because numba's cache
notices changes to only one.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A column's next step is predicted from its last LAGS steps, and from TAPS steps (two before to one
# after) of each of REFERENCES earlier columns. Weights have WEIGHT_BITS binary places.
LAGS, TAPS, REFERENCES, WEIGHT_BITS = 16, 4, 4, 12
FEATURES = LAGS + TAPS * REFERENCES
PADDING = LAGS + 1
# A residual is coded under the table for: its recent size in half octaves, how far the prediction
# is from a whole number, and how surprising this row was in earlier columns.
LEVELS, LEANS, SURPRISES = 28, 3, 3
DIRECT, TOKENS, TOTAL = 16, 32, 1 << 16

_LOW, _RANGE, _AT, _READING = range(4)
_USUAL_GRID, _WHOLE_GRID, _FIRST_LATTICE = range(3)
_POWERS = np.array([float(10**exponent) for exponent in range(16)])
_LATTICES = 25  # from 10^9 down to 10^-15
_LARGEST = 2.0**51
_STEEPEST = 1 << 30
_ENTRIES = 32


def code_table(
    values: Array,  # [column, row]; filled in when reading
    sketch: Array,  # the same shape, or no columns
    grids: Array,  # [column, (bound, unit, per, centre)]: values become multiples of unit / per
    references: Array,  # [column, REFERENCES]: how many columns back, or 0
    weights: Array,  # [column, filter, FEATURES]; either may have one entry for all columns
    tables: Array,  # [context, TOKENS + 1], cumulative
    data: Array,
    reading: bool,
    counts: Array,  # [context, TOKENS] to add to, or empty
) -> tuple[int, Array]:
    """Return the bytes used, and each column's steps, padded."""
    columns, rows = values.shape
    state = np.array([0, 1 << 48, 0, int(reading)], np.int64)
    if reading:
        for _ in range(3):
            state[_LOW] = state[_LOW] << 16 | _pull(state, data)
    steps = np.zeros((columns, rows + PADDING))
    guesses = np.zeros((2, rows))
    work = np.zeros((4, max(rows, _ENTRIES)), np.int64)
    work[3] = 44  # no surprise yet
    bits = values.view(np.int64)
    for c in range(columns):
        _code_column(
            state, data, c, values[c], bits[c], sketch[c] if len(sketch) else guesses[0, :0],
            grids[c], references[c % len(references)], weights[c % len(weights)],
            tables, counts, steps, guesses, work,
        )  # fmt: skip
    return _finish(state, data), steps


def _code_column(
    state: Array, data: Array, c: int, x: Array, bits: Array, sketch: Array, grid: Array,
    references: Array, filters: Array, tables: Array, counts: Array, steps: Array, guesses: Array,
    work: Array,
) -> None:  # fmt: skip
    rows, writing = len(x), not state[_READING]
    q, hole, entries, surprise = work[0, :rows], work[1, :rows], work[2], work[3]
    kind = holes = size = 0
    if writing:
        kind = _choose_grid(x, grid)
        holes = _quantise(x, sketch, grid, kind, q, hole)
        size = _rank(q, entries)
    if _code_uniform(state, data, int(kind + holes + size > 0), 2):
        kind = min(_code_golomb(state, data, kind, 0), _FIRST_LATTICE + _LATTICES - 1)
        holes = _code_uniform(state, data, holes, 2)
        size = min(_code_golomb(state, data, size, 0), _ENTRIES)
    if holes:
        _code_holes(state, data, x, bits, hole)
    else:
        hole[:] = 0

    unit, per = _spacing(grid, kind)
    centre = 0.0 if len(sketch) and kind < _FIRST_LATTICE else grid[3] * per / unit
    start = int(centre) if abs(centre) < _LARGEST else 0
    if size:
        entries[0] = start + _code_signed(state, data, entries[0] - start)
        for i in range(1, size):
            entries[i] = entries[i - 1] + _code_golomb(state, data, entries[i] - entries[i - 1], 4)
        q[0] = _code_uniform(state, data, q[0], size)
    else:
        q[0] = start + _code_signed(state, data, q[0] - start)
    if size != 1:
        choice = _choose_filter(q, c, steps, references, filters, guesses) if writing else 0
        chosen = filters[_code_uniform(state, data, choice, len(filters))]
        _predict(guesses[0], c, steps, references, chosen, writing)
        _code_steps(state, data, q, hole, steps[c], guesses[0], chosen, surprise, tables, counts)
    if not writing:
        for t in range(rows):
            if not hole[t]:
                level = entries[min(max(q[t], 0), size - 1)] if size else q[t]
                x[t] = _base(sketch, t, kind) + level * unit / per


# From values to whole numbers


def _choose_grid(x: Array, grid: Array) -> int:
    """Values that lie on a coarse decimal lattice, such as counts and labels, stay exact."""
    usual = grid[1] / grid[2] if grid[0] else 0.0
    for kind in range(_FIRST_LATTICE, _FIRST_LATTICE + _LATTICES):
        unit, per = _spacing(grid, kind)
        if unit / per < min(usual, 1.0):
            break
        t = 0
        while t < len(x) and (x[t] != x[t] or np.rint(x[t] * per / unit) * unit / per == x[t]):
            t += 1
        if t == len(x):
            return kind if unit / per >= usual else _WHOLE_GRID
    return _USUAL_GRID


def _spacing(grid: Array, kind: int) -> tuple[float, float]:
    if kind == _USUAL_GRID:
        return grid[1], grid[2]
    if kind == _WHOLE_GRID:
        return 2 * np.floor(grid[0]) + 1, 1.0
    exponent = 9 + _FIRST_LATTICE - kind
    return _POWERS[max(exponent, 0)], _POWERS[max(-exponent, 0)]


def _base(sketch: Array, t: int, kind: int) -> float:
    if not len(sketch) or kind >= _FIRST_LATTICE:
        return 0.0
    return float(np.rint(sketch[t]) if kind == _WHOLE_GRID else sketch[t])


def _quantise(x: Array, sketch: Array, grid: Array, kind: int, q: Array, hole: Array) -> int:
    """A hole is a value that is missing, or that the grid cannot bring within the bound."""
    unit, per = _spacing(grid, kind)
    bound, inverse, holes = grid[0], per / unit, 0
    for t in range(len(x)):
        base = _base(sketch, t, kind)
        level = np.rint((x[t] - base) * inverse)
        good = (abs(level) < _LARGEST) & (abs(base + level * unit / per - x[t]) <= bound)
        q[t] = int(level if good else 0.0)
        hole[t] = 1 - int(good)
        holes |= 1 - int(good)
    if holes:
        first = 0
        while first < len(x) - 1 and hole[first]:
            first += 1
        for t in range(len(x)):
            if hole[t]:
                q[t] = q[max(t - 1, first)]
    return holes


def _rank(q: Array, entries: Array) -> int:
    """Replace a few scattered levels by their ranks, if that pays. Return how many, or 0."""
    size, entries[0] = 1, q[0]
    for t in range(1, len(q)):
        if q[t] != q[t - 1]:
            at = _place(entries, size, q[t])
            if at == size or entries[at] != q[t]:
                if size == _ENTRIES:
                    return 0
                for i in range(size, at, -1):
                    entries[i] = entries[i - 1]
                entries[at] = q[t]
                size += 1
    if size > 1 and entries[size - 1] - entries[0] < 3 * size:
        return 0
    saved = last = 0
    for t in range(len(q)):
        at = _place(entries, size, q[t])
        saved += _bit_length(abs(q[t] - q[t - 1])) - _bit_length(abs(at - last)) if t else 0
        last = at
    if saved < 24 * (size - 1):
        return 0
    for t in range(len(q)):
        q[t] = _place(entries, size, q[t])
    return size


def _place(entries: Array, size: int, level: int) -> int:
    at = 0
    for i in range(size):
        at += int(entries[i] < level)
    return at


def _code_holes(state: Array, data: Array, x: Array, bits: Array, hole: Array) -> None:
    """Alternate runs of ordinary values and of one exact value."""
    rows, writing, t = len(x), not state[_READING], 0
    while t < rows:
        end = t
        while writing and end < rows and not hole[end]:
            end += 1
        end = min(t + _code_golomb(state, data, end - t, 2), rows)
        hole[t:end] = 0
        if end == rows:
            return
        t, end = end, end + 1
        while writing and end < rows and hole[end] and bits[end] == bits[t]:
            end += 1
        end = min(t + 1 + _code_golomb(state, data, end - t - 1, 0), rows)
        hole[t:end] = 1
        if _code_uniform(state, data, int(x[t] != x[t]), 2):
            if not writing:
                x[t:end] = np.nan
        else:
            idle = 29 * _code_uniform(state, data, int(bits[t] & 0x1FFFFFFF == 0), 2)  # a float32
            exact = np.int64(_code_bits(state, data, bits[t] >> idle, 64 - idle)) << idle
            if not writing:
                bits[t:end] = exact
        t = end


# Prediction


def _choose_filter(
    q: Array, c: int, steps: Array, references: Array, filters: Array, guesses: Array
) -> int:
    for t in range(1, len(q)):
        steps[c, LAGS + t] = min(max(q[t] - q[t - 1], -_STEEPEST), _STEEPEST)
    choice, least = 0, np.inf
    for index in range(len(filters)):
        _predict(guesses[1], c, steps, references, filters[index], True)
        cost = _misfit(steps[c, LAGS:], guesses[1])
        if cost < least:
            choice, least = index, cost
    return choice


def _predict(
    guess: Array, c: int, steps: Array, references: Array, weights: Array, own: bool
) -> None:
    """A reader does not have the column's own steps yet, and adds their share row by row."""
    guess[:] = 0
    for lag in range(0, LAGS if own else 0, TAPS):
        _correlate(guess, steps[c, lag:], weights[lag : lag + TAPS])
    for i in range(REFERENCES):
        if 0 < references[i] <= c:
            at = LAGS + TAPS * i
            _correlate(guess, steps[c - references[i], LAGS - 2 :], weights[at : at + TAPS])


def _code_steps(
    state: Array, data: Array, q: Array, hole: Array, steps: Array, guess: Array, weights: Array,
    surprise: Array, tables: Array, counts: Array,
) -> None:  # fmt: skip
    rows, reading, one = len(q), state[_READING] != 0, 1 << WEIGHT_BITS
    opening, total, largest = min(rows, 48), 0.0, 0.0
    for t in range(0 if reading else opening):
        error = abs(np.rint(steps[LAGS + t] - guess[t] / one))
        total, largest = total + error, max(largest, error)
    if largest > 16 * (total - largest + 1):  # such as the first tick of a steady clock
        total -= largest
    octave = _code_golomb(state, data, max(_bit_length(int(total * 1024 / opening)) - 4, 0), 3)
    fast = slow = 12 << min(octave, 48)  # running means of |residual|, in 1,024ths
    for t in range(1, rows):
        if hole[t]:
            q[t] = q[t - 1]
            continue
        exact = guess[t]
        for lag in range(LAGS if reading else 0):
            exact += weights[lag] * steps[t + lag]
        whole = (int(exact) + one // 2) >> WEIGHT_BITS
        lean = int(exact) - whole * one
        sign = -1 if lean < 0 else 1  # so that the likelier side comes first

        size = (fast + slow) >> 1
        length = _bit_length(size | 16)
        shift = max(length - 12, 0)
        level = 2 * (min(length, LEVELS // 2 + 4) - 5) + (size >> (length - 2) & 1)
        context = (level * int(size >= 16) * LEANS + (lean * sign * 47 >> 15)) * SURPRISES
        context += int(surprise[t] >= 28) + int(surprise[t] >= 64)

        residual = (q[t] - q[t - 1] - whole) * sign
        folded = 2 * abs(residual) - int(residual > 0)
        token = folded >> shift
        if token >= DIRECT:
            token = min(DIRECT + _bit_length(token) - 5, TOKENS - 1)
        token = _code_token(state, data, token, tables[context])
        if len(counts):
            counts[context, token] += 1
        if token == TOKENS - 1:
            folded = _code_bits(state, data, folded, 56)
        elif token >= DIRECT:
            width = token - DIRECT + 4 + shift
            folded = 1 << min(width, 56) | _code_bits(state, data, folded, min(width, 56))
        else:
            folded = token << shift | _code_bits(state, data, folded, shift)
        if reading:
            step = whole + sign * ((folded + 1) >> 1 if folded & 1 else -(folded >> 1))
            q[t] = q[t - 1] + step
            steps[LAGS + t] = min(max(step, -_STEEPEST), _STEEPEST)

        miss = min(min((folded + 1) >> 1, 1 << 42) << 10, 8 * size + 4096)  # one spike is no trend
        fast += (miss - fast) >> 2
        slow += (miss - slow) >> 5
        surprise[t] += (4 * min(miss << 4 >> _bit_length(size + 64), 63) - surprise[t]) >> 2


# The range coder. It keeps a 48-bit interval, and moves 16 bits at a time.


def _code_token(state: Array, data: Array, token: int, table: Array) -> int:
    share = state[_RANGE] >> 16
    if state[_READING]:
        target, token = min(state[_LOW] // share, TOTAL - 1), 0
        while table[token + 1] <= target:
            token += 1
    _narrow(state, data, table[token] * share, (table[token + 1] - table[token]) * share)
    return token


def _code_uniform(state: Array, data: Array, value: int, count: int) -> int:
    share = state[_RANGE] // count
    if state[_READING]:
        value = min(state[_LOW] // share, count - 1)
    _narrow(state, data, value * share, share)
    return int(value)


def _code_bits(state: Array, data: Array, value: int, width: int) -> int:
    result = np.int64(0)
    while width > 0:
        part = min(width, 16)
        width -= part
        result = result << part | _code_uniform(
            state, data, value >> width & (1 << part) - 1, 1 << part
        )
    return int(result)


def _code_golomb(state: Array, data: Array, value: int, order: int) -> int:
    """Exp-Golomb: the length in unary, then the digits."""
    value = max(value, 0) + (1 << order)
    width = order
    while width < 56 and _code_uniform(state, data, int(value >> width > 1), 2):
        width += 1
    return (1 << width | _code_bits(state, data, value, width)) - (1 << order)


def _code_signed(state: Array, data: Array, value: int) -> int:
    size = _code_golomb(state, data, abs(value), 5)
    return -size if _code_uniform(state, data, int(value < 0), 2) else size


def _narrow(state: Array, data: Array, start: int, size: int) -> None:
    if state[_READING]:
        low = min(state[_LOW] - start, size - 1)
        if size < 1 << 32:
            low, size = low << 16 | _pull(state, data), size << 16
    else:
        low = state[_LOW] + start  # a carry waits above bit 48
        if size < 1 << 32:
            _push(state, data, low >> 32)
            low, size = (low & 0xFFFFFFFF) << 16, size << 16
    state[_LOW], state[_RANGE] = low, size


def _pull(state: Array, data: Array) -> int:
    """Zeros follow the end, so the writer need not store them."""
    at = state[_AT]
    state[_AT] = at + 2
    high = int(data[at]) if at < len(data) else 0
    return high * 256 + (int(data[at + 1]) if at + 1 < len(data) else 0)


def _push(state: Array, data: Array, word: int) -> None:
    at = state[_AT]
    data[at], data[at + 1], state[_AT] = word >> 8 & 255, word & 255, at + 2
    carry = word >> 16
    while carry:
        at -= 1
        carry += int(data[at])
        data[at], carry = carry & 255, carry >> 8


def _finish(state: Array, data: Array) -> int:
    """Write the roundest number in the interval."""
    if state[_READING]:
        return len(data)
    low, zeros = state[_LOW], 48
    while -(-low >> zeros) << zeros >= low + state[_RANGE]:
        zeros -= 8
    low = -(-low >> zeros) << zeros
    for _ in range(3):
        _push(state, data, low >> 32)
        low = (low & 0xFFFFFFFF) << 16
    end = int(state[_AT])
    while end and not data[end - 1]:
        end -= 1
    return end


# Three primitives are array expressions for Python, and loops for numba.


def _bit_length(value: int) -> int:
    return int(value).bit_length()


def _correlate(total: Array, series: Array, weights: Array) -> None:
    total += np.correlate(series[: len(total) + TAPS - 1], weights)


def _misfit(steps: Array, guess: Array) -> float:
    """Grows roughly like the bits that the residuals need. Only the writer uses it."""
    return float(((((steps[: len(guess)] - guess / 2**WEIGHT_BITS) ** 2) + 1) ** 0.125).sum())


def _correlate_loop(total: Array, series: Array, weights: Array) -> None:
    a, b, c, d = weights[0], weights[1], weights[2], weights[3]
    for t in range(len(total) if a or b or c or d else 0):
        total[t] += a * series[t] + b * series[t + 1] + c * series[t + 2] + d * series[t + 3]


def _misfit_loop(steps: Array, guess: Array) -> float:
    total = np.float32(0)
    for t in range(len(guess)):
        miss = np.float32(steps[t] - guess[t] / 2**WEIGHT_BITS)
        total += math.sqrt(math.sqrt(math.sqrt(miss * miss + np.float32(1))))
    return float(total)


@functools.cache
def compiled() -> Callable[..., tuple[int, Array]]:
    """`code_table` as machine code. Loading numba takes half a second and about 90 MB."""
    from numba import njit
    from numba.cpython.unsafe.numbers import leading_zeros
    from numba.extending import overload, register_jitable

    # The helpers allocate nothing, so they need not count references.
    lean: Any = {"_nrt": False, "error_model": "numpy"}
    inner = lean | {"forceinline": True}
    zeros: Any = leading_zeros
    overload(_bit_length, inner)(lambda value: lambda value: 64 - zeros(np.int64(value)))
    for primitive, loop in ((_correlate, _correlate_loop), (_misfit, _misfit_loop)):
        overload(primitive, lean | {"fastmath": True}, strict=False)(lambda *_, loop=loop: loop)
    for helper in (_code_token, _code_bits, _code_uniform, _narrow, _base, _place):
        register_jitable(**inner)(helper)
    for other in (
        _code_column, _choose_grid, _spacing, _quantise, _rank, _code_holes, _choose_filter,
        _predict, _code_steps, _code_golomb, _code_signed, _pull, _push, _finish,
    ):  # fmt: skip
        register_jitable(**lean)(other)
    machine: Any = njit(nogil=True)(code_table)
    with contextlib.suppress(RuntimeError):  # nowhere to write, as in a hardened service
        machine.enable_caching()
    return cast(Callable[..., tuple[int, Array]], machine)
