"""Handing out encrypted results, and the fleet's status."""

import functools
import time
from asyncio import to_thread
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hushfleet.access.certificates import Role
from hushfleet.access.credentials import Credentials
from hushfleet.ckks.plan import Plan
from hushfleet.errors import InputError
from hushfleet.release import Release
from hushfleet_cloud import summaries
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_protos import reading_pb2 as pb

_Batches = Iterator[list[pb.ReadItem]]
_RESULT_FIELDS = pb.Result.DESCRIPTOR.fields_by_name.keys()


@dataclass(frozen=True)
class Reading:
    credentials: Credentials
    store: Store
    presence: Presence

    @allow(Role.READER, Role.OWNER)
    async def read(self, query: pb.ReadQuery, call: Call) -> None:
        def results(device: str) -> _Batches:
            for page in self.store.history.pages(device, query):
                rows = (row._asdict() for row in page)
                fields = ({k: row[k] for k in _RESULT_FIELDS & row.keys()} for row in rows)
                yield [pb.ReadItem(result=pb.Result(**values)) for values in fields]

        await self._send(query, call, "the signal" if query.signal else "answers", results)

    @allow(Role.READER, Role.OWNER)
    async def summarise(self, query: pb.ReadQuery, call: Call) -> None:
        @functools.cache
        def plan(version: int) -> Plan:
            return self.credentials.from_owner(Release, self.store.published.release(version)).plan

        def sums(device: str) -> _Batches:
            for total in summaries.by_day(self.store.history.pages(device, query), plan):
                yield [pb.ReadItem(sum=total)]

        await self._send(query, call, "summaries", sums)

    @allow(Role.READER, Role.OWNER)
    async def get_status(self, query: pb.StatusQuery, call: Call) -> pb.Status:
        return pb.Status(
            release=await to_thread(self.store.published.newest_release),
            job=self.presence.job,
            roster=self.presence.roster.version,
            devices=[pb.DeviceStatus(**row) for row in await to_thread(self.store.fleet.status)],
        )

    async def _send(
        self, query: pb.ReadQuery, call: Call, what: str, batches: Callable[[str], _Batches]
    ) -> None:
        """One batch is in memory at a time, so a slow reader holds up only itself."""
        await call.send(pb.ReadItem(began=time.time()))
        sent = set()
        for device in await to_thread(self._devices, query, call.caller.name, what):
            remaining = batches(device)
            while batch := await to_thread(next, remaining, None):
                for item in batch:
                    if (key_id := item.result.key_id or item.sum.key_id) not in sent:
                        sent.add(key_id)
                        key = await to_thread(self.store.history.key, key_id, "note", "certificate")
                        await call.send(pb.ReadItem(key=pb.StoredKey(id=key_id, **key._asdict())))
                    await call.send(item)

    def _devices(self, query: pb.ReadQuery, reader: str, what: str) -> list[str]:
        known, asked = self.store.fleet.names(), list(dict.fromkeys(query.devices))
        if strangers := set(asked).difference(known):
            raise InputError(f"no device named {min(strangers)!r} has been in touch")
        if query.release:
            self.store.published.release(query.release)  # or it is refused
        names = ", ".join(asked[:20]) + (f" and {len(asked) - 20} more" if asked[20:] else "")
        self.store.fleet.note_event(reader, f"fetched {what} of {names or 'all devices'}")
        if query.HasField("finished_after"):
            fresh = self.store.history.devices_with_results(query.finished_after)
            return [name for name in asked or known if name in fresh]
        return asked or known
