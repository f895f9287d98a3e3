"""Carrying the owner's word to the fleet."""

import time
from asyncio import to_thread
from collections.abc import AsyncIterator
from dataclasses import dataclass

from hushfleet.access.member_config import DevicePolicy, Grant, MemberConfig, RevocationList
from hushfleet.access.pki import certificates
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Credentials
from hushfleet.support.errors import InputError, UpgradeNeeded
from hushfleet_cloud.cluster_state import ClusterState
from hushfleet_cloud.inference.pool import Pool
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store, tasks
from hushfleet_protos import members_pb2 as pb


@dataclass(frozen=True)
class MembersService:
    credentials: Credentials
    store: Store
    cluster: ClusterState
    pool: Pool

    @allow(Role.OWNER)
    async def publish_terms(self, updates: AsyncIterator[pb.Update], call: Call) -> pb.Done:
        published, by_key = self.store.published, {}
        async for update in updates:
            if update.HasField("roster"):
                version = self.credentials.from_owner(RevocationList, update.roster).version
                await to_thread(published.announce, "roster", version, update.roster)
                await self.cluster.refresh()
            else:
                terms = self._checked(update.terms)
                holder = certificates.identify(terms.certificate, self.credentials.authority)
                by_key[holder.public_key] = terms.version, update.terms
        if by_key:  # in one transaction, so that no device is ahead of the cloud or its readers
            await to_thread(published.add_terms, by_key, time.time_ns())
            await self.cluster.refresh()
            await to_thread(self.store.tasks.retry, tasks.NO_KEY)
            self.pool.wake()
        return pb.Done()

    @allow(Role.READER, Role.DEVICE)
    async def get_terms(self, query: pb.TermsQuery, call: Call) -> pb.Update:
        return pb.Update(terms=await to_thread(self.store.published.terms, call.caller.public_key))

    @allow(Role.OWNER)
    async def put_ledger(self, entries: AsyncIterator[pb.LedgerEntry], call: Call) -> pb.LedgerKept:
        async for item in entries:
            await to_thread(self.store.published.add_entry, item.number, item.entry)
        return pb.LedgerKept(erased_through=await to_thread(self.store.history.erased_through))

    @allow(Role.OWNER)
    async def get_ledger(self, query: pb.LedgerQuery, call: Call) -> None:
        for row in await to_thread(self.store.published.entries, query.start):
            await call.send(pb.LedgerEntry(**row._asdict()))

    @allow(Role.OWNER)
    async def get_events(self, query: pb.EventQuery, call: Call) -> None:
        for row in await to_thread(self.store.fleet.events):
            await call.send(pb.Event(**row._asdict()))

    @allow(Role.OWNER)
    async def erase(self, device: pb.DeviceName, call: Call) -> pb.Erased:
        history = self.store.history
        until = (
            device.stored_until if device.HasField("stored_until") else await to_thread(history.now)
        )
        return pb.Erased(records=await to_thread(history.erase, device.name, until, device.action))

    def _checked(self, signed: bytes) -> MemberConfig:
        try:
            return self.credentials.from_owner(DevicePolicy, signed)
        except UpgradeNeeded:
            raise
        except InputError:  # it is of the other kind
            return self.credentials.from_owner(Grant, signed)
