"""Searching for the CKKS parameters that best meet a goal.

`variants` are the forms that a model may take, `choices` makes a search space of them, and
`explorer` searches it for the `goal`. Then `tuning` gives the finalists a rehearsal, which is a
trial under real encryption.
"""

from hushfleet_optim.tuner.goal import Figures, Goal, Unmet
from hushfleet_optim.tuner.tuning import Effort, Finalist, Tuned
from hushfleet_optim.tuner.variants import tune, tune_network

__all__ = ["Effort", "Figures", "Finalist", "Goal", "Tuned", "Unmet", "tune", "tune_network"]
