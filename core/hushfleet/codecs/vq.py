"""Vector quantisation, with codebooks by Linde, Buzo and Gray's splitting."""

from collections.abc import Callable

import numpy as np

from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError

# Takes a cost to minimise, a codebook to start from, and the least and greatest value of an entry.
# Returns the best codebook that it found.
Optimizer = Callable[[Callable[[Floats], float], Floats, float, float], Floats]

_TOLERANCE = 1e-3
_MAX_PASSES = 30
_BATCH = 4096


def fit_codebook(vectors: Floats, size: int, optimizer: Optimizer | None = None) -> Floats:
    """Return `size` codewords for [vector, value].

    An optimizer refines the codebook, and its result is kept only if it is better.
    """
    if size < 1 or vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise InputError("a codebook needs a size of at least 1, and rows of finite numbers")
    vectors = np.asarray(vectors, np.float64)
    codebook: Floats = vectors.mean(0, keepdims=True)
    while len(codebook) < size:
        codebook = lloyd(vectors, _split(vectors, codebook, size - len(codebook)))
    if optimizer is None:
        return codebook

    def cost(candidate: Floats) -> float:
        return distortion(vectors, candidate)

    found = optimizer(cost, codebook, float(vectors.min()), float(vectors.max()))
    return min(codebook, lloyd(vectors, found), key=cost)


def lloyd(vectors: Floats, codebook: Floats) -> Floats:
    """Move each codeword to the mean of its vectors, until that no longer helps."""
    codebook = codebook.astype(np.float64)
    before = np.inf
    for _ in range(_MAX_PASSES):
        cell, errors = _errors(vectors, codebook)
        if errors.sum() >= before * (1 - _TOLERANCE):
            break
        before = errors.sum()
        members = np.bincount(cell, minlength=len(codebook))
        sums = np.stack([np.bincount(cell, column, len(codebook)) for column in vectors.T], 1)
        codebook[members > 0] = sums[members > 0] / members[members > 0, None]
        if len(idle := np.flatnonzero(members == 0)[: len(vectors)]):
            codebook[idle] = vectors[np.argsort(-errors)[: len(idle)]]
    return codebook


def nearest(vectors: Floats, codebook: Floats) -> Ints:
    """Return the index of each vector's nearest codeword.

    The distance |v - c|^2 is least where v.c - |c|^2 / 2 is greatest.
    """
    half = np.vecdot(codebook, codebook) / 2
    cells = np.empty(len(vectors), np.int64)
    for at in range(0, len(vectors), _BATCH):
        cells[at : at + _BATCH] = (vectors[at : at + _BATCH] @ codebook.T - half).argmax(1)
    return cells


def distortion(vectors: Floats, codebook: Floats) -> float:
    """The mean squared error of a value."""
    return float(_errors(vectors, codebook)[1].sum() / vectors.size)


def tiles(image: Floats, height: int, width: int) -> Floats:
    """[row, column] -> [tile, value]. The last row and column repeat to fill the edge tiles."""
    if image.shape[0] % height or image.shape[1] % width:
        image = np.pad(image, ((0, -image.shape[0] % height), (0, -image.shape[1] % width)), "edge")
    grid = image.reshape(-1, height, image.shape[1] // width, width)
    return grid.swapaxes(1, 2).reshape(-1, height * width)


def untile(vectors: Floats, height: int, width: int, shape: tuple[int, ...]) -> Floats:
    """Undo `tiles`, for an image of this shape."""
    across = -(-shape[1] // width)
    grid = vectors.reshape(-1, across, height, width).swapaxes(1, 2)
    return grid.reshape(-1, across * width)[: shape[0], : shape[1]]


def _errors(vectors: Floats, codebook: Floats) -> tuple[Ints, Floats]:
    """Return each vector's codeword, and its squared distance from it."""
    cell = nearest(vectors, codebook)
    misses = vectors - codebook[cell]
    return cell, np.einsum("ij,ij->i", misses, misses)


def _split(vectors: Floats, codebook: Floats, most: int) -> Floats:
    """Split the cells with the largest error, each towards its farthest vector."""
    cell, errors = _errors(vectors, codebook)
    worst = np.argsort(-np.bincount(cell, errors, len(codebook)))[:most]
    order = np.argsort(errors)
    farthest = np.zeros(len(codebook), np.int64)
    farthest[cell[order]] = order
    nudge = 0.01 * (vectors[farthest[worst]] - codebook[worst])
    return np.concatenate([codebook, codebook[worst] + nudge])
