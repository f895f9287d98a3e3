"""What one private job has cost, as the owner's ledger keeps it and later jobs carry it."""

from hushfleet.support.formats import Versioned


class Charge(Versioned, frozen=True):
    job: int  # its version
    noise: float  # DP-SGD's multiplier
    rate: float  # of sampling
    steps: int
    exempt: frozenset[bytes] = frozenset()  # the devices that were enrolled only after it
