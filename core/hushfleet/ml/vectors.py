"""Finding the channels that are the three axes of one vector, such as ax, ay and az."""

import numpy as np

from hushfleet.support.arrays import Ints


def find(channels: tuple[str, ...]) -> Ints:
    """Return [vector, axis]: the places of channels whose names differ only by x, y and z."""
    unused = {name.casefold(): place for place, name in enumerate(channels)}
    found = []
    for name in list(unused):
        for at in (index for index, letter in enumerate(name) if letter == "x"):
            axes = [name[:at] + axis + name[at + 1 :] for axis in "xyz"]
            if all(axis in unused for axis in axes):
                found.append([unused.pop(axis) for axis in axes])
    return np.array(found, np.int64).reshape(-1, 3)
