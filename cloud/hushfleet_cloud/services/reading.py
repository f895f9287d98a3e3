"""Handing out encrypted results, and the fleet's status."""

import functools
import itertools
from asyncio import to_thread
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Credentials
from hushfleet.ckks.plan import Plan
from hushfleet.release import Release
from hushfleet.support.errors import InputError, UnknownKey
from hushfleet_cloud.cluster_state import ClusterState
from hushfleet_cloud.inference import summaries
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.database import Row
from hushfleet_cloud.store.queries import RecordSelection, devices_with_results
from hushfleet_protos import reading_pb2 as pb

_Batches = Iterator[list[pb.ReadItem]]
_RESULT_FIELDS = pb.Result.DESCRIPTOR.fields_by_name.keys()


@dataclass(frozen=True)
class ReadingService:
    credentials: Credentials
    store: Store
    cluster: ClusterState

    @allow(Role.READER, Role.OWNER)
    async def read(self, query: pb.ReadQuery, call: Call) -> None:
        def results(selection: RecordSelection) -> _Batches:
            for page in itertools.chain(selection.pages(), selection.passed_over()):
                yield [*map(_result, page)]

        await self._send(query, call, "the signal" if query.signal else "answers", results)

    @allow(Role.READER, Role.OWNER)
    async def summarise(self, query: pb.ReadQuery, call: Call) -> None:
        @functools.cache
        def plan(version: int) -> Plan:
            return self.credentials.from_owner(Release, self.store.published.release(version)).plan

        def sums(selection: RecordSelection) -> _Batches:
            rows = itertools.chain.from_iterable(selection.pages())
            for part in summaries.by_day(rows, query, plan):
                yield [pb.ReadItem(sum=part) if isinstance(part, pb.Sum) else _result(part)]

        await self._send(query, call, "summaries", sums)

    @allow(Role.READER, Role.OWNER)
    async def get_status(self, query: pb.StatusQuery, call: Call) -> pb.Status:
        return pb.Status(
            release=await to_thread(self.store.published.newest_release),
            job=self.cluster.job,
            roster=self.cluster.revocation_list.version,
            time=await to_thread(self.store.history.now),
            devices=[pb.DeviceStatus(**row) for row in await to_thread(self.store.fleet.status)],
        )

    async def _send(
        self,
        query: pb.ReadQuery,
        call: Call,
        what: str,
        batches: Callable[[RecordSelection], _Batches],
    ) -> None:
        """One batch is in memory at a time, so a slow reader holds up only itself."""
        await call.send(pb.ReadItem(began=await to_thread(self.store.tasks.committed_until)))
        sent_keys = set[bytes]()
        for device in await to_thread(self._devices, query, call.caller.name, what):
            selection = await to_thread(RecordSelection, self.store, device, query)
            remaining = self._with_keys(batches(selection), selection, sent_keys)
            while batch := await to_thread(next, remaining, None):
                for item in batch:
                    await call.send(item)

    def _with_keys(
        self, batches: _Batches, selection: RecordSelection, sent: set[bytes]
    ) -> _Batches:
        """Put each key before the first item that needs it, and fail if an erasure intervenes."""
        try:
            for batch in batches:
                needed = dict.fromkeys(item.result.key_id or item.sum.key_id for item in batch)
                yield [*(self._key(key_id) for key_id in needed if key_id not in sent), *batch]
                sent.update(needed)
        except UnknownKey:
            selection.require_whole()
            raise
        selection.require_whole()

    def _key(self, key_id: bytes) -> pb.ReadItem:
        key = self.store.history.key(key_id, "note", "certificate")
        return pb.ReadItem(key=pb.StoredKey(id=key_id, note=key.note, certificate=key.certificate))

    def _devices(self, query: pb.ReadQuery, reader: str, what: str) -> list[str]:
        known, asked = self.store.fleet.names(), list(dict.fromkeys(query.devices))
        if strangers := set(asked).difference(known):
            raise InputError(f"no device named {min(strangers)!r} has been in touch")
        if query.release:
            self.store.published.release(query.release)  # or it is refused
        names = ", ".join(asked[:20]) + (f" and {len(asked) - 20} more" if asked[20:] else "")
        self.store.fleet.note_event(reader, f"fetched {what} of {names or 'all devices'}")
        if query.HasField("finished_after"):
            fresh = devices_with_results(self.store, query.finished_after)
            return [name for name in asked or known if name in fresh]
        return asked or known


def _result(row: Row) -> pb.ReadItem:
    columns = row._asdict()
    return pb.ReadItem(result=pb.Result(**{n: columns[n] for n in _RESULT_FIELDS & columns.keys()}))
