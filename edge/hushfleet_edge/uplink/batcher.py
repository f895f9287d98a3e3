"""When a request leaves, and with how many windows. Only counts and the clock decide."""

from dataclasses import dataclass

from hushfleet.ckks import wire
from hushfleet.release import Release
from hushfleet_edge.uplink.uploader import MONTH_S

_HEADER_BYTES, _SEALED_METADATA_BYTES = 400, 12


@dataclass
class Batcher:
    """Finds one count that the sensor reaches just within `max_delay`, and keeps to it.

    The cloud adds up replies only where their counts are equal, which a plain deadline, with a
    window more or less each time, would not give.
    """

    capacity: int
    max_delay: float
    quota: int = 0
    _late: bool = False  # whether the last request left at the deadline

    def due(self, waiting: int, waited: float) -> int:
        """How many windows to send now, given the seconds that the oldest has waited."""
        if waiting >= self.capacity:
            self._late = False
            return self.capacity
        if waited >= 0.9 * self.max_delay and 0 < self.quota <= waiting <= 1.1 * self.quota:
            self._late = False
            return self.quota
        if waited < self.max_delay or not waiting:
            return 0
        # A near miss is jitter. A wide one may be a pause, and a second is a new rate.
        near = 0 < self.quota - waiting <= 1 + self.quota // 50
        if learn := near or self._late or not self.quota:
            self.quota = waiting
        self._late = not learn
        return waiting


def request_bytes(release: Release) -> int:
    sealed_metadata = _SEALED_METADATA_BYTES * release.windows_per_request
    return wire.request_size(release.plan.contract, 1) + sealed_metadata + _HEADER_BYTES


def cost(release: Release, max_delay: float) -> str:
    size, windows = request_bytes(release), release.windows_per_request
    rate = windows * release.job_config.data.hop / max_delay
    keys = wire.keys_size(release.plan.contract)
    return (
        f"max_delay = {max_delay:g} costs {(size * MONTH_S / max_delay + keys) / 1e6:,.0f} MB a "
        f"month, in requests of {size / 1e3:.0f} KB. "
        f"Above {round(rate, 3):,g} rows a second, requests fill "
        "sooner and the cost grows with the rate"
    )
