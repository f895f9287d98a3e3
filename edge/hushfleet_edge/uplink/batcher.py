"""When a request leaves, and with how many windows. Only counts and the clock decide."""

from dataclasses import dataclass

from hushfleet.ckks import wire
from hushfleet.release import Release
from hushfleet_edge.uplink.token_bucket import MONTH_S

_HEADER_BYTES = 400
_SEALED_METADATA_BYTES = 12  # for each window


@dataclass
class Batcher:
    """Finds one count that the sensor reaches just within `max_delay`, and keeps to it.

    The cloud adds up replies only where their counts are equal, which a plain deadline, with a
    window more or less each time, would not give.
    """

    capacity: int  # the windows in a full request
    max_delay: float
    quota: int = 0  # the count that it has found, or 0
    _missed_quota: bool = False  # whether the last request left at the deadline, far from it

    def due(self, waiting: int, waited: float) -> int:
        """Return how many windows to send now, given the seconds that the oldest has waited."""
        if waiting >= self.capacity:
            self._missed_quota = False
            return self.capacity
        if waited >= 0.9 * self.max_delay and 0 < self.quota <= waiting <= 1.1 * self.quota:
            self._missed_quota = False
            return self.quota
        if waited < self.max_delay or not waiting:
            return 0
        # A near miss is jitter. A wide one may be a pause, and a second is a new rate.
        near_miss = 0 < self.quota - waiting <= 1 + self.quota // 50
        if near_miss or self._missed_quota or not self.quota:
            self.quota = waiting
            self._missed_quota = False
        else:
            self._missed_quota = True
        return waiting


def request_bytes(release: Release) -> int:
    """Return about how large each of this release's requests is, as it is sent."""
    sealed_metadata = _SEALED_METADATA_BYTES * release.windows_per_request
    return wire.request_size(release.plan.contract, 1) + sealed_metadata + _HEADER_BYTES


def describe_cost(release: Release, max_delay: float) -> str:
    """Say, for the log, how many bytes a month this delay costs."""
    size = request_bytes(release)
    monthly = size * MONTH_S / max_delay + wire.keys_size(release.plan.contract)
    filling_rate = release.windows_per_request * release.job_config.data.hop / max_delay
    return (
        f"max_delay = {max_delay:g} costs {monthly / 1e6:,.0f} MB a month, "
        f"in requests of {size / 1e3:.0f} KB. "
        f"Above {round(filling_rate, 3):,g} rows a second, requests fill "
        "sooner and the cost grows with the rate"
    )
