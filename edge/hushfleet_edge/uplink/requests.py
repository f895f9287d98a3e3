"""Gathering latents into requests of one fixed size, and queuing those in the outbox."""

import secrets
from collections import deque
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfleet.ml.device_stage import clip_latents
from hushfleet.records import SealedMetadata
from hushfleet.release import Release
from hushfleet.support.formats import Document
from hushfleet_edge.inference.predictor import EncodedWindows
from hushfleet_edge.sources.readings import Cursor, cursors_at
from hushfleet_edge.uplink.batcher import Batcher, request_bytes
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Place, Sealer

_MAX_UNSEALED_REQUESTS = 32


class Progress(Document, frozen=True):
    """What is safely in the outbox, so that a restart neither repeats a window nor skips one."""

    KIND = "progress"
    VERSION = 2

    stream: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(16))
    records: int = 0
    windows: int = 0
    cursors: dict[str, Cursor] = msgspec.field(default_factory=dict)  # by file
    release: int = 0
    context: bytes = b""  # the last latents of that release, which the next request repeats
    quota: int = 0  # the windows that the batcher puts in a request of that release

    @classmethod
    def upgrade(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        """Version 1 also held the processor time that the device had used."""
        return {name: fields[name] for name in fields.keys() - {"inference_s", "sealing_s"}}


class RequestBuilder:
    """Holds one release's latents until a request is due, and queues it with the new progress.

    With `if_room`, a method leaves windows waiting rather than push a record out of the queue.
    """

    def __init__(self, release: Release, outbox: Outbox, sealer: Sealer, max_delay: float) -> None:
        self.waiting = 0  # windows
        self._release = release
        self._outbox = outbox
        self._sealer = sealer
        self._request_bytes = request_bytes(release)
        self._pending = deque[tuple[EncodedWindows, float]]()  # each with the time that it came

        progress = outbox.load(Progress) or Progress()
        if progress.release != release.version:
            width, _ = release.plan.contract.request.shape
            context = np.zeros((release.job_config.context, width), np.float32).tobytes()
            progress = replace(progress, release=release.version, context=context, quota=0)
        self._progress = progress
        self._batcher = Batcher(release.windows_per_request, max_delay, progress.quota)

    @property
    def blocked(self) -> bool:
        """Whether a full request waits, and would push a record out of the queue."""
        return self.waiting >= self._batcher.capacity and not self._may_queue(if_room=True)

    def add(self, windows: EncodedWindows, now: float) -> None:
        """Hold these windows. `now`, here and below, is by the monotonic clock."""
        self._pending.append((windows, now))
        self.waiting += len(windows)

    def queue_due(self, now: float, *, if_room: bool = False) -> None:
        """Queue each request that is full, or whose oldest window has waited long enough."""
        while self._may_queue(if_room):
            _, oldest = self._pending[0]
            count = self._batcher.due(self.waiting, waited=now - oldest)
            if not count:
                break
            self._queue(count)

    def flush(self, *, if_room: bool = False) -> None:
        """Queue all the windows that wait."""
        while self._may_queue(if_room):
            self._queue(min(self.waiting, self._batcher.capacity))

    def drop_excess(self) -> None:
        """While nothing may be sealed, bound the memory by dropping the oldest requests."""
        capacity = self._batcher.capacity
        while self.waiting > _MAX_UNSEALED_REQUESTS * capacity:
            self._take(capacity)
            self._advance(capacity)
            self._outbox.count_dropped(self._progress)

    def _may_queue(self, if_room: bool) -> bool:
        return bool(self.waiting) and (not if_room or self._outbox.has_room(self._request_bytes))

    def _queue(self, count: int) -> None:
        """Seal the oldest `count` windows as one request, after their context."""
        progress = self._progress
        parts = self._take(count)
        width, steps = self._release.plan.contract.request.shape
        context = np.frombuffer(progress.context, np.float32).reshape(-1, width)
        latents = clip_latents(np.concatenate([context, *(part.latents for part in parts)]))
        # Answers to the padding would tell a reader more of the last latents, unless it is random.
        padding = np.frombuffer(secrets.token_bytes((steps - len(latents)) * width), np.int8) / 128
        record = self._sealer.seal_latents(
            self._release,
            latents=np.concatenate([latents, padding.reshape(-1, width)]).T,
            place=Place(progress.stream, progress.records, first_window=progress.windows),
            sealed_metadata=SealedMetadata(
                times=np.concatenate([part.times for part in parts]),
                anomaly=np.concatenate([part.anomaly for part in parts]),
            ),
        )
        cursors = cursors_at({part.origin: int(part.next_rows[-1]) for part in parts})
        self._progress = replace(
            progress,
            cursors=progress.cursors | cursors,
            context=latents[count:].tobytes(),
            quota=self._batcher.quota,
        )
        self._advance(count)
        self._outbox.add(record, self._progress)

    def _advance(self, windows: int) -> None:
        """Use up one record's number, and those of its windows."""
        before = self._progress
        self._progress = replace(
            before, records=before.records + 1, windows=before.windows + windows
        )

    def _take(self, count: int) -> list[EncodedWindows]:
        """Remove and return the oldest `count` windows."""
        self.waiting -= count
        taken = []
        while count:
            windows, since = self._pending.popleft()
            if len(windows) > count:
                self._pending.appendleft((windows[count:], since))
            taken.append(windows[:count])
            count -= len(taken[-1])
        return taken
