"""The matrix of a linear torch operation, read off by running torch's own code.

So every stride, dilation and padding means exactly what it means in torch. Unit vectors would take
a run for each input. Here, inputs that no output reads together share one, and a convolution takes
as many runs for a long sequence as for a short one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hushfleet.ckks.circuit import Matrix
from hushfleet.support.arrays import Floats, Ints

# The batch size that the module is shown. Unlikely as another size, so mixing of samples shows.
ROWS = 127
# Primes, so that the taps of a dilated kernel fall in different classes.
_PERIODS = (1, 7, 61, 509)
# Probes are this large, so that adding a bias rounds away no part of a weight.
_GAIN = 2.0**200

Function = Callable[[Tensor], Tensor]


def zeros(shape: tuple[int, ...]) -> Tensor:
    return torch.zeros(ROWS, *shape, dtype=torch.float64)


def matrix_of(function: Function, shape: tuple[int, ...], blank: Tensor) -> Matrix:
    """Return the matrix of an affine function of ROWS samples, which takes zeros to `blank`."""
    if math.prod(shape) <= max(ROWS, 4 * blank[0].numel()):
        return _Prober(lambda x: function(x) - blank, shape).matrix()
    # With few outputs the transpose takes fewer runs, and that is the gradient.
    with torch.enable_grad():
        x = zeros(shape).requires_grad_()
        y = function(x.clone()) + 0 * x.sum()  # which has a gradient even if x is not read

    def transposed(weights: Tensor) -> Tensor:
        return torch.autograd.grad(y, x, weights, retain_graph=True)[0]

    return _Prober(transposed, tuple(blank.shape[1:])).matrix().T.tocsr()


@dataclass(frozen=True)
class _Prober:
    function: Function
    shape: tuple[int, ...]

    def matrix(self) -> Matrix:
        """Return the function's matrix, from one probe for each colour of input.

        An input's colour is its index modulo a period on each axis.
        """
        shape = self.shape or (1,)
        size = math.prod(self.shape)
        indices = np.indices(shape).reshape(len(shape), size)
        tables = [self._sources(along) if size > 4 * ROWS else None for along in indices]
        periods = [
            n if table is None else len(table) for n, table in zip(shape, tables, strict=True)
        ]
        colours = np.asarray(np.ravel_multi_index(tuple(indices), periods, mode="wrap"))
        chunks = []
        first = 0
        for responses in self._responses(colours, np.ones((1, size))):
            at = np.flatnonzero(responses != 0)
            colour, output = np.divmod(at, responses.shape[2])
            source = [
                r if table is None else table[r, output]
                for r, table in zip(np.unravel_index(first + colour, periods), tables, strict=True)
            ]
            inputs = np.ravel_multi_index(source, shape, mode="clip")
            chunks.append((responses.ravel()[at] / _GAIN, output, inputs))
            first += len(responses)
        weights, rows, columns = map(np.concatenate, zip(*chunks, strict=True))
        return sparse.csr_array((weights, (rows, columns)), shape=(responses.shape[2], size))

    def _sources(self, along: Ints) -> Ints | None:
        """[class, output] -> the one index on this axis, of that class, that the output reads.

        Multiplying a probe by the index multiplies the response by a whole number if the output
        reads one index, and by a random mean if it reads several. None if no period parts them.
        """
        noise = np.random.default_rng(0).uniform(1, 2, len(along))
        for period in (p for p in _PERIODS if 2 * p <= along.max() + 1):
            table = []
            for responses in self._responses(along % period, np.stack([noise, noise * along])):
                plain, weighted = responses.swapaxes(0, 1)
                index = weighted / np.where(plain != 0, plain, 1)
                if not np.abs(index - np.rint(index)).max() < 1e-7:
                    break
                table.append(np.rint(index).astype(np.int64))
            else:
                return np.concatenate(table)
        return None

    def _responses(self, colours: Ints, probes: Floats) -> Iterator[Floats]:
        """[colour, probe, output], some colours at a time: each probe, cut down to each colour."""
        count = int(colours.max()) + 1
        each = ROWS // len(probes)
        for first in range(0, count, each):
            x = np.zeros((ROWS, len(colours)))
            taken = min(each, count - first)
            chosen = np.flatnonzero((first <= colours) & (colours < first + each))
            for k, probe in enumerate(probes):
                x[(colours[chosen] - first) * len(probes) + k, chosen] = _GAIN * probe[chosen]
            y = self.function(torch.from_numpy(x).view(ROWS, *self.shape))
            yield y[: taken * len(probes)].reshape(taken, len(probes), -1).numpy()
