"""The fixed beat on which a live device sends, and what that costs.

The sizes and times of its records follow from its settings and its release, and from nothing that
its sensor says or leaves unsaid. So they show the cloud nothing.
"""

import math
from dataclasses import dataclass
from typing import Self

from hushfleet.ckks import wire
from hushfleet.expectation import Expectation
from hushfleet.release import Release
from hushfleet.report import MAX_WINDOWS, Room
from hushfleet.support.arrays import Floats
from hushfleet_edge.settings import UplinkSettings
from hushfleet_edge.uplink.token_bucket import MONTH_S

RECORD_OVERHEAD_BYTES = 360  # a record's signed header, and its envelopes

_FILL = 0.975  # of a request, at the known rate. The rest is for a sensor's clock that runs fast.
_REPORT_SPARE = 1.05
_ASSUMED_RATE = 0.8  # windows a second, to size reports by if the release knows no rate
_SHORTEST_FILL_S = 10  # windows that fill a request sooner are a backlog, and not a sensor's pace
_CLOCK_SLACK_S = 60  # between a sensor's timestamps and the device's clock
_HOUR_S = 3600


@dataclass(frozen=True)
class Beat:
    """A report leaves on every beat, and a request on every so many."""

    release: Release
    uplink: UplinkSettings
    seconds: float
    report_room: Room
    beats_a_request: int  # 0 if no latents are sent
    request_room: Room

    @classmethod
    def of(cls, release: Release, uplink: UplinkSettings, rate: float | None = None) -> Self:
        """Return the slowest beat that keeps the settings' delays, at `rate` windows a second."""
        if not rate and release.rate:
            rate = release.rate / release.job_config.data.hop
        seconds = uplink.report_every
        beats_a_request = 0
        if uplink.latents:
            filling_s = _FILL * release.windows_per_request / rate if rate else math.inf
            request_s = min(uplink.max_delay, filling_s)
            beats_a_request = math.ceil(request_s / uplink.report_every)
            seconds = request_s / beats_a_request
        windows = math.ceil(_REPORT_SPARE * (rate or _ASSUMED_RATE) * seconds)
        most = release.windows_per_request if uplink.latents else MAX_WINDOWS
        needed = (rate or _ASSUMED_RATE) * seconds * beats_a_request
        form = release.plan.contract.form_holding(math.ceil(needed / _FILL))
        return cls(
            release=release,
            uplink=uplink,
            seconds=seconds,
            report_room=Room(min(windows, most)),
            beats_a_request=beats_a_request,
            request_room=Room(form.reply.shape[-1]),
        )

    @property
    def request_s(self) -> float:
        return self.seconds * self.beats_a_request

    def keeps_up_with(self, rate: float) -> bool:
        """Return whether its records hold this many windows a second."""
        fits_reports = rate * self.seconds <= self.report_room.windows
        return fits_reports and rate * self.request_s < self.request_room.windows

    @property
    def report_bytes(self) -> int:
        channels = len(self.release.job_config.data.channels)
        return self.report_room.bytes(channels) + RECORD_OVERHEAD_BYTES

    @property
    def monthly_bytes(self) -> float:
        """What its records and keys take in a month, without TLS."""
        total = self.report_bytes * MONTH_S / self.seconds
        if self.beats_a_request:
            total += request_bytes(self.release, self.request_room) * MONTH_S / self.request_s
            total += wire.keys_size(self.release.plan.contract)
        return total

    def __str__(self) -> str:
        text = f"a report of {self.report_bytes:,} bytes every {self.seconds:.3g} s"
        if self.beats_a_request:
            size = request_bytes(self.release, self.request_room) / 1e3
            text += f" and a request of {size:.0f} KB every {self.request_s:,.4g} s"
        return f"{text}: {self.monthly_bytes / 1e6:,.0f} MB a month"


def request_bytes(release: Release, room: Room) -> int:
    """Return about how large a request with this room is, as it is sent."""
    schema = release.job_config.data
    report = room.bytes(len(schema.channels))
    if schema.label:
        report += Expectation.size(room.windows * schema.outputs)
    form = release.plan.contract.form_holding(room.windows)
    return wire.request_size(form, 1) + report + RECORD_OVERHEAD_BYTES


class PaceMeter:
    """Measures a sensor's steady rate, for a release that knows none or whose rate it exceeds."""

    def __init__(self, windows: int, now: float) -> None:
        self._length = windows  # of one measurement
        self._counted = 0
        self._since = now
        self._last_rate = 0.0

    def count(self, windows: int, now: float) -> float | None:
        """Return the windows a second, whenever two measurements in a row agree on them."""
        self._counted += windows
        if self._counted < self._length:
            return None
        seconds = now - self._since
        earlier = self._last_rate
        self._last_rate = rate = self._counted / seconds if seconds >= _SHORTEST_FILL_S else 0
        self._counted = 0
        self._since = now
        return min(earlier, rate) if 0.8 * earlier < rate < 1.25 * earlier else None


class PublicSpan:
    """The span of time that a live device's records show, by which the cloud finds them.

    It must hold their windows' times, and not give them away. So it is a fixed stretch around the
    device's clock. If the sensor's timestamps fall outside, it moves by hours and stays there.
    """

    def __init__(self, offsets: tuple[float, float], last_sealed_at: float) -> None:
        self.offsets = offsets  # of its two ends from the device's clock, in seconds
        self._last_sealed_at = last_sealed_at  # by an earlier run, or 0
        self._first_at: float | None = None

    def around(self, times: Floats, *, now: float, wait_s: float) -> tuple[float, float]:
        """Return the start and end for a record whose windows may have waited for `wait_s`.

        A run's first records reach back to the last run, whether or not it left any windows.
        """
        self._first_at = now if self._first_at is None else self._first_at
        before = 2 * wait_s + _CLOCK_SLACK_S
        if self._last_sealed_at and now - self._first_at < 2 * wait_s:
            before += max(0, now - self._last_sealed_at)
        if len(times):
            earliest, latest = float(times.min()) - now, float(times.max()) - now
            if earliest < self.offsets[0] - before or latest > self.offsets[1] + _CLOCK_SLACK_S:
                self.offsets = (
                    (math.floor(earliest / _HOUR_S) - 1.0) * _HOUR_S,
                    (math.ceil(latest / _HOUR_S) + 1.0) * _HOUR_S,
                )
        start, end = now + self.offsets[0] - before, now + self.offsets[1] + _CLOCK_SLACK_S
        return math.floor(start), math.ceil(end)  # whole numbers take half the bytes
