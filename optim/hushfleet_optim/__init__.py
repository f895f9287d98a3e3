"""Metaheuristics for any objective, and the tuner that chooses CKKS parameters with them.

The tuner needs torch, so it is imported by its own name: `hushfleet_optim.tuner`.
"""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
from hushfleet_optim.algorithms import ALGORITHMS
from hushfleet_optim.search import Result, Search, minimize
from hushfleet_optim.spaces import Box, Choice, Integer, Real, Space

__all__ = [
    "ALGORITHMS",
    "Box",
    "Choice",
    "Integer",
    "Real",
    "Result",
    "Search",
    "Space",
    "minimize",
]
