"""How fast one machine does each CKKS operation. Taking a profile needs no torch."""

import os
import platform

from hushfleet.ckks.compiler.planning.costs import NOMINAL, Costs
from hushfleet.support.formats import Document
from hushfleet_optim import measuring, microbenchmarks


class Profile(Document, frozen=True):
    """What each CKKS operation costs on one machine."""

    KIND = "profile"

    machine: str
    costs: dict[int, Costs]  # by ring degree

    def __post_init__(self) -> None:
        if self.costs.keys() != NOMINAL.keys():
            raise ValueError("it does not cover every ring degree")


def measure() -> Profile:
    """Time this machine, on one core. It takes a few seconds."""
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return Profile(machine, measuring.on_one_thread(microbenchmarks.costs_by_degree))
