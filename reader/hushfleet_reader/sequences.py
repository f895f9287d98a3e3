"""Noticing records that are missing or come twice, and so how far a history is complete."""

import bisect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from hushfleet.records import RecordHeader, RecordMetadata, companion_stream
from hushfleet.support.errors import Error
from hushfleet_reader.download import Unread

_HINT = "They are still on the device, or were dropped, deleted or withheld."
_REMEMBERED = 2**19  # answered records, so that following takes no more memory as time passes


@dataclass(frozen=True)
class _RunEnd:
    """What the last of some consecutive records says of the device's history."""

    time: float  # that their contents reach
    companions: int  # records of the other stream that were sealed before it


class _Stream:
    """The numbers seen in one stream, as runs, so that memory grows with gaps and not records."""

    def __init__(self) -> None:
        self.edges: list[int] = []  # where each run starts and stops, in turn
        self.anchored = False  # whether the lowest is the very first, or ends before the range
        self.in_range = False  # whether any is inside it
        self._ends: dict[int, _RunEnd] = {}  # by the edge at which the run stops

    def add(self, metadata: RecordMetadata, reaches: float | None, too_early: bool) -> None:
        number = metadata.sequence
        at = bisect.bisect(self.edges, number)
        if at % 2:
            return
        if at == 0:
            self.anchored = number == 0 or too_early
        self.in_range |= reaches is not None
        near = slice(max(at - 1, 0), at + 1)  # an edge that the new run shares is no edge
        self.edges[near] = sorted(set(self.edges[near]) ^ {number, number + 1})

        own = _RunEnd(metadata.start if reaches is None else reaches, metadata.companions)
        stop = self.edges[bisect.bisect(self.edges, number)]
        before, last = self._ends.pop(number, own), self._ends.get(stop, own)
        self._ends[stop] = _RunEnd(max(before.time, own.time, last.time), last.companions)

    @property
    def unbroken(self) -> int:
        """The number of the first record that is missing, or has yet to come."""
        return self.edges[1] if self.anchored else 0

    @property
    def unbroken_end(self) -> _RunEnd | None:
        return self._ends.get(self.unbroken)

    @property
    def has_gaps(self) -> bool:
        return bool(self.edges) and self.unbroken != self.edges[-1]


class Sequences:
    """The records that a reader has been sent.

    A card that was restored from an older image gives new records numbers that it has used before.
    So gaps are found by number, and repeats by digest.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, bytes], _Stream] = defaultdict(_Stream)
        self._answered = OrderedDict[int, None]()

    def add(
        self, metadata: RecordMetadata, reaches: float | None, *, too_early: bool = False
    ) -> None:
        """Note a sound record, and the time that it reaches, or None if it is outside the range."""
        self._seen[metadata.device, metadata.stream].add(metadata, reaches, too_early)

    def is_repeat(self, header: RecordHeader, release: int) -> bool:
        """Note that a release has answered a record, and return whether it had before."""
        answer = hash((header.body_digest, release))
        if answer in self._answered:
            return True
        self._answered[answer] = None
        if len(self._answered) > _REMEMBERED:
            self._answered.popitem(last=False)
        return False

    def gaps(self, *, from_the_start: bool = True) -> Iterator[Unread]:
        for (device, _), seen in self._seen.items():
            if from_the_start and not seen.anchored:
                yield Unread(device, Error(f"there is a gap before record {seen.edges[0]}", _HINT))
            for first, after in zip(seen.edges[1::2], seen.edges[2::2], strict=False):
                fault = f"there is a gap: records {first} to {after - 1} are missing"
                yield Unread(device, Error(fault, _HINT))

    def complete_until(self, *, with_reports: bool) -> dict[str, datetime]:
        """Return, by each device's own signatures, a time before which none of its records lack.

        Each record counts those of both kinds that came before it. So the cloud can withhold
        unnoticed only what comes after this time. A device that has no such time is left out.
        """
        whole = defaultdict[str, list[float]](list)
        broken = defaultdict[str, list[float | None]](list)
        for (device, stream), seen in self._seen.items():
            if not seen.in_range:
                continue
            companion = self._seen.get((device, companion_stream(stream)), _Stream())
            ends = [(seen.unbroken_end, companion), (companion.unbroken_end, seen)]
            times = [
                end.time
                for end, other in ends
                if end and (end.companions <= other.unbroken or not with_reports)
            ]
            if times and not seen.has_gaps:
                whole[device].append(max(times))
            else:
                broken[device].append(max(times, default=None))

        # A device starts new streams when it loses its state. The first that is broken ends it all.
        until = {device: max(times) for device, times in whole.items() if device not in broken}
        for device, limits in broken.items():
            if None not in limits:
                until[device] = min(limit for limit in limits if limit is not None)
        return {device: datetime.fromtimestamp(time, UTC) for device, time in until.items()}
