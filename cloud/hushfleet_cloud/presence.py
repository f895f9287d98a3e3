"""Which devices are attached, and what they should all be told."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from hushfleet_protos.devices_pb2 import Notice


class Presence:
    def __init__(self, release: int) -> None:
        self.notice = Notice(release=release)
        self._changed = asyncio.Event()
        self._attached: Counter[tuple[str, bool]] = Counter()

    def announce(self, **news: int) -> None:
        self.notice = Notice(**{"release": self.notice.release, "job": self.notice.job} | news)
        self._changed.set()
        self._changed = asyncio.Event()

    async def notices(self) -> AsyncIterator[Notice]:
        while True:
            changed = self._changed
            yield self.notice
            await changed.wait()

    @contextmanager
    def attached(self, device: str, trains: bool) -> Iterator[None]:
        self._attached[device, trains] += 1
        try:
            yield
        finally:
            self._attached -= Counter([(device, trains)])

    def devices(self, *, training: bool = False) -> set[str]:
        return {device for device, trains in self._attached if trains or not training}
