"""Samples as words, and how alike they are by Jaro-Winkler (section 3.14)."""

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import JaroWinkler

from hushfleet.support.arrays import Floats

_REACH = 2.5  # the alphabet spans this many standard deviations each way


def spell(values: Floats) -> list[str]:
    """A word for each standardised sample, with a letter for each value."""
    letters = np.clip((values / _REACH + 1) * 13, 0, 25).astype(np.uint8) + ord("A")
    return [word.tobytes().decode() for word in letters]


def similarity(some: Floats, others: Floats) -> float:
    """The mean over pairs, from 0 for nothing in common to 1 for a generator that has collapsed."""
    return float(process.cpdist(spell(some), spell(others), scorer=JaroWinkler.similarity).mean())
