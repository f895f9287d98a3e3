"""What the owner calls to check the replies that no device can. See `hushfleet.vouchers`."""

from asyncio import to_thread
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass

from hushfleet.access.pki.certificates import Role
from hushfleet.support.errors import InputError
from hushfleet.transport import KEY_CHUNK_BYTES
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.values import StoredVoucher
from hushfleet_protos import verification_pb2 as pb


@dataclass(frozen=True)
class VerificationService:
    store: Store

    @allow(Role.OWNER)
    async def list_replies(self, query: pb.RepliesQuery, call: Call) -> None:
        until = await to_thread(self.store.tasks.committed_until)
        pages = self.store.vouchers.awaited(query.release, until)
        while page := await to_thread(next, pages, None):
            lists = defaultdict[bytes, pb.ReplyList](pb.ReplyList)
            for reply in page:
                lists[reply.key_id].records.append(reply.record)
                lists[reply.key_id].digests.append(reply.digest)
            for key_id, listed in lists.items():
                listed.key_id = key_id
                listed.until = until
                await call.send(listed)

    @allow(Role.OWNER)
    async def get_request(self, query: pb.RecordNumber, call: Call) -> pb.StoredRequest:
        record = await self.store.in_bulk(self.store.history.record, query.number)
        if not record or record.body is None:
            raise InputError(f"record {query.number} is no longer stored")
        [key] = await to_thread(self.store.keys.get, record.key_id)
        return pb.StoredRequest(
            header=record.header,
            body=record.body,
            note=key.wrapped_keys,
            certificate=key.certificate,
        )

    @allow(Role.OWNER)
    async def get_evaluation_keys(self, key: pb.KeyId, call: Call) -> None:
        data = await self.store.in_bulk(self.store.keys.evaluation_keys, key.id)
        for start in range(0, len(data), KEY_CHUNK_BYTES):
            await call.send(pb.KeyChunk(data=data[start : start + KEY_CHUNK_BYTES]))

    @allow(Role.OWNER)
    async def put_vouchers(
        self, given: AsyncIterator[pb.SignedVoucher], call: Call
    ) -> pb.VouchersStored:
        stored = [StoredVoucher(v.key_id, v.release, v.until, v.voucher) async for v in given]
        await to_thread(self.store.vouchers.add, stored)
        return pb.VouchersStored()
