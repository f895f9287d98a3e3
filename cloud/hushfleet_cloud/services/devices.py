"""What devices call."""

from asyncio import to_thread
from collections.abc import AsyncIterator
from dataclasses import dataclass

from hushfleet import records
from hushfleet.access.pki.certificates import Role
from hushfleet.ckks import wire
from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError, Overloaded
from hushfleet.transport import PROTOCOL
from hushfleet_cloud import limits, metrics
from hushfleet_cloud.cluster_state import ClusterState
from hushfleet_cloud.inference.pool import Pool
from hushfleet_cloud.key_upload import KeyUpload
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.values import DeviceReport
from hushfleet_protos.devices_pb2 import Hello, KeyPart, KeyStored, Notice, Record, Report, Stored
from hushfleet_protos.inference_pb2 import Chunk, InferReply, InferRequest, KeysStored

_MAX_ACKNOWLEDGEMENT_BYTES = 1024
# Records are stored data, so the cloud takes them from every released agent.
_OLDEST_PROTOCOL = 1


@dataclass(frozen=True)
class DevicesService:
    """Serves both Devices and Inference."""

    store: Store
    cluster: ClusterState
    pool: Pool
    limits: limits.Limits
    clock: Clock

    @allow(Role.DEVICE)
    async def attach(self, hello: Hello, call: Call) -> None:
        if not _OLDEST_PROTOCOL <= hello.protocol <= PROTOCOL:
            raise InputError(
                f"the device speaks protocol {hello.protocol}, and the cloud {PROTOCOL}",
                f"Upgrade Hushfleet on the {'device' if hello.protocol < PROTOCOL else 'cloud'}.",
            )
        cluster = self.cluster
        sent = None
        may_train = hello.protocol == PROTOCOL
        trains = hello.trains and may_train
        async with cluster.attached(call.caller.name, protocol=hello.protocol, trains=trains):
            async for _ in cluster.changes():
                device_policy = await to_thread(
                    self.store.published.member_config, call.caller.public_key
                )
                job = cluster.job if may_train else 0
                notice = Notice(charter=device_policy, rollout=cluster.rollout, job=job)
                if notice != sent:
                    await call.send(notice)
                    sent = notice

    @allow(Role.DEVICE)
    async def check_in(self, report: Report, call: Call) -> Stored:
        if len(report.acknowledgement) > _MAX_ACKNOWLEDGEMENT_BYTES:
            raise InputError("the acknowledgement is too long")
        reported = DeviceReport(
            acknowledgement=report.acknowledgement,
            release=report.release,
            backlog=report.backlog,
            dropped=report.dropped,
        )
        with self.limits.admitting(call.caller.name, size=0):
            await to_thread(self.store.activity.note_report, call.caller.name, reported)
        return Stored()

    @allow(Role.DEVICE)
    async def put_key(self, parts: AsyncIterator[KeyPart], call: Call) -> KeyStored:
        self._require_room()
        parts = aiter(parts)
        first = await anext(parts, KeyPart())
        wrapped = records.checked_note(first.note, call.caller)
        rest = await self.limits.gather_keys(
            call.caller.name, (part.evaluation_keys async for part in parts)
        )
        upload = KeyUpload(self.store, wrapped.key_id, call.caller, first.note, self.clock)
        data = first.evaluation_keys + rest
        digest = wrapped.evaluation_digest
        if not first.size:
            await self.store.in_bulk(upload.put_whole, data, digest)
            return KeyStored()
        with (
            self.limits.admitting(call.caller.name, len(data)),
            self.limits.storing_in_bulk(call.caller.name),
        ):
            resume_at = await self.store.in_bulk(
                upload.put_piece, data, first.offset, first.size, digest
            )
        return KeyStored(resume_at=resume_at)

    @allow(Role.DEVICE)
    async def submit(self, record: Record, call: Call) -> Stored:
        self._require_room()
        signed, body = record.header, record.body
        with self.limits.admitting(call.caller.name, record.ByteSize()):
            header = records.checked_header(signed, call.caller, body)
            if header.metadata.kind is records.RecordKind.REPORT:
                # It may hold an alert, so it waits neither for workers nor for the object store.
                is_new = await to_thread(self.store.history.add_record, header, signed, body)
            else:
                if self.cluster.waiting > limits.MAX_WAITING:
                    raise Overloaded("too many records are waiting for workers")
                with self.limits.storing_in_bulk(call.caller.name):
                    add = self.store.history.add_record
                    is_new = await self.store.in_bulk(add, header, signed, body)
                self.pool.wake()
        if is_new:
            metrics.STORED_BYTES.inc(len(signed) + len(body))
        return Stored()

    @allow(Role.DEVICE)
    async def put_evaluation_keys(self, chunks: AsyncIterator[Chunk], call: Call) -> KeysStored:
        self._require_room()
        keys = await self.limits.gather_keys(
            call.caller.name, (chunk.data async for chunk in chunks)
        )
        upload = KeyUpload(self.store, wire.key_id_of(keys), call.caller, b"", self.clock)
        await self.store.in_bulk(upload.put_whole, keys)
        return KeysStored()

    @allow(Role.DEVICE)
    async def infer(self, request: InferRequest, call: Call) -> InferReply:
        with self.limits.admitting(call.caller.name, request.ByteSize()):
            reply = await self.pool.infer(call.caller.name, request.release, request.request)
        return InferReply(reply=reply)

    def _require_room(self) -> None:
        if self.store.room.is_short:
            raise Overloaded("its disk is full")
