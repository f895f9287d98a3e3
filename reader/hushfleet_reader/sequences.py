"""Noticing records that are missing or that come twice."""

import bisect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator

from hushfleet.records import RecordHeader, RecordMetadata
from hushfleet.support.errors import Error
from hushfleet_reader.download import Unread

_REMEMBERED = 2**19  # answered records, so that following takes no more memory as time passes


class _Runs:
    """A set of numbers kept as runs, so that its memory grows with its gaps and not its size."""

    def __init__(self) -> None:
        self.edges: list[int] = []  # where each run starts and stops, in turn

    def add(self, number: int) -> None:
        at = bisect.bisect(self.edges, number)
        if at % 2:
            return
        near = slice(max(at - 1, 0), at + 1)  # an edge that the new run shares is no edge
        self.edges[near] = sorted(set(self.edges[near]) ^ {number, number + 1})


class Sequences:
    """The records that a reader has been sent.

    A card that was restored from an older image gives new records numbers that it has used before.
    So gaps are found by number, and repeats by digest.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, bytes], _Runs] = defaultdict(_Runs)
        self._answered = OrderedDict[int, None]()

    def add(self, metadata: RecordMetadata) -> None:
        self._seen[metadata.device, metadata.stream].add(metadata.sequence)

    def is_repeat(self, header: RecordHeader, release: int) -> bool:
        """Note that a release has answered a record, and return whether it had before."""
        answer = hash((header.body_digest, release))
        if answer in self._answered:
            return True
        self._answered[answer] = None
        if len(self._answered) > _REMEMBERED:
            self._answered.popitem(last=False)
        return False

    def gaps(self, *, from_the_start: bool) -> Iterator[Unread]:
        for (device, _), seen in self._seen.items():
            edges = [0 if from_the_start else seen.edges[0], *seen.edges]
            for first, after in zip(edges[::2], edges[1::2], strict=False):
                if after > first:
                    fault = f"there is a gap: records {first} to {after - 1} are missing"
                    hint = "They are still on the device, or were dropped, deleted or withheld."
                    yield Unread(device, Error(fault, hint))
