"""This replica's view of the shared news, and the devices that are attached to it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hushfleet.access.bundles import CloudBundle
from hushfleet.access.member_config import NO_REVOCATIONS, RevocationList
from hushfleet_cloud import metrics
from hushfleet_cloud.store import Store

POLL_S = 0.5  # for news that came through another replica
HEARTBEAT_S = 30


class ClusterState:
    def __init__(self, bundle: CloudBundle, store: Store) -> None:
        self.bundle, self._store = bundle, store
        self.revocation_list, self.rollout, self.job = NO_REVOCATIONS, b"", 0
        self.waiting = 0  # new records with no answer yet, on all replicas
        self.on_revocation_list: Callable[[RevocationList], None] = lambda revocation_list: None
        self._versions: dict[str, int] = {}
        self._refreshing, self._changed = asyncio.Lock(), asyncio.Event()
        self._closed = False
        self._attached: Counter[str] = Counter()

    async def refresh(self) -> None:
        published, credentials = self._store.published, self.bundle.credentials
        async with self._refreshing:
            versions = await asyncio.to_thread(published.news_versions)
            if versions == self._versions:
                return
            revocation_list, self.rollout, own = await asyncio.to_thread(
                lambda: (
                    published.news("roster"),
                    published.news("rollout"),
                    published.terms(credentials.identity.public_key),
                )
            )
            self.bundle, self.job = self.bundle.updated(own), versions.get("job", 0)
            if revocation_list:
                self.revocation_list = credentials.from_owner(RevocationList, revocation_list)
                self.on_revocation_list(self.revocation_list)
            self._versions = versions
            self._wake()

    async def poll(self) -> None:
        await self.refresh()
        self.waiting = await asyncio.to_thread(self._store.tasks.waiting)
        metrics.WAITING.set(self.waiting)

    async def heartbeat(self) -> None:
        until = time.time() + 3 * HEARTBEAT_S
        await asyncio.to_thread(self._store.fleet.keep_attached, list(self._attached), until)

    async def announce(self, *, job: int) -> None:
        await asyncio.to_thread(self._store.published.announce, "job", job)
        await self.refresh()

    async def changes(self) -> AsyncIterator[None]:
        """Yield now, and after any news, until the replica closes."""
        while not self._closed:
            changed = self._changed
            yield
            await changed.wait()

    @asynccontextmanager
    async def attached(self, device: str, *, protocol: int, trains: bool) -> AsyncIterator[None]:
        note, until = self._store.fleet.note_contact, time.time() + 3 * HEARTBEAT_S
        await asyncio.to_thread(
            note, device, protocol=protocol, trains=trains, attached_until=until
        )
        self._attached[device] += 1
        try:
            with metrics.ATTACHED.track_inprogress():
                yield
        finally:
            self._attached[device] -= 1
            if not self._attached[device]:
                del self._attached[device]
                await asyncio.to_thread(self._store.fleet.keep_attached, [device], 0)

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
