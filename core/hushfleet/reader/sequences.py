"""Noticing records that are missing or that come twice."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

from hushfleet.errors import Error
from hushfleet.reader.download import Unread
from hushfleet.records import Label


class _Runs:
    """A set of numbers, whose size is that of its gaps. So a reader can follow for ever."""

    def __init__(self) -> None:
        self.edges: list[int] = []  # where each run starts and stops, in turn

    def add(self, number: int) -> bool:
        at = bisect.bisect(self.edges, number)
        if at % 2:
            return False
        near = slice(max(at - 1, 0), at + 1)  # an edge that the new run shares is no edge
        self.edges[near] = sorted(set(self.edges[near]) ^ {number, number + 1})
        return True


class Sequences:
    def __init__(self) -> None:
        self._answered: dict[tuple[str, bytes, int], _Runs] = defaultdict(_Runs)
        self._seen: dict[tuple[str, bytes], _Runs] = defaultdict(_Runs)  # by any release

    def add(self, label: Label, release: int) -> bool:
        """Return False if this release's answer to it was seen before."""
        self._seen[label.device, label.stream].add(label.sequence)
        return self._answered[label.device, label.stream, release].add(label.sequence)

    def gaps(self, *, from_the_start: bool) -> Iterator[Unread]:
        for (device, _), seen in self._seen.items():
            edges = [0 if from_the_start else seen.edges[0], *seen.edges]
            for first, after in zip(edges[::2], edges[1::2], strict=False):
                if after > first:
                    fault = f"there is a gap: records {first} to {after - 1} are missing"
                    hint = "They are still on the device, or were dropped, deleted or withheld."
                    yield Unread(device, Error(fault, hint))
