"""Noticing records that are missing or that come twice."""

from collections import defaultdict
from collections.abc import Iterator

from hushfleet.errors import Error
from hushfleet.reader.download import Unread
from hushfleet.records import Label


class Sequences:
    def __init__(self) -> None:
        # (device, stream) -> sequence number -> the releases whose answers to it were seen
        self._seen: dict[tuple[str, bytes], dict[int, set[int]]] = defaultdict(dict)

    def add(self, label: Label, release: int) -> bool:
        """Return False if it was seen before."""
        releases = self._seen[label.device, label.stream].setdefault(label.sequence, set())
        fresh = release not in releases
        releases.add(release)
        return fresh

    def gaps(self, *, from_the_start: bool) -> Iterator[Unread]:
        for (device, _), seen in self._seen.items():
            ordered = sorted(seen)
            for before, after in zip([-1, *ordered], ordered, strict=False):
                if after > before + 1 and (from_the_start or before >= 0):
                    fault = f"there is a gap: records {before + 1} to {after - 1} are missing"
                    hint = "They are still on the device, or were dropped, deleted or withheld."
                    yield Unread(device, Error(fault, hint))
