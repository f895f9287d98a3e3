"""What devices call."""

from asyncio import to_thread
from collections.abc import AsyncIterator
from dataclasses import dataclass

from hushfleet import records
from hushfleet.access.certificates import Role
from hushfleet.errors import InputError, IntegrityError
from hushfleet_cloud.pool import Pool
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_protos.devices_pb2 import Hello, KeyPart, Record, Stored

MAX_KEY_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Devices:
    store: Store
    presence: Presence
    pool: Pool

    @allow(Role.DEVICE)
    async def attach(self, hello: Hello, call: Call) -> None:
        await to_thread(self.store.note_contact, call.caller.name)
        with self.presence.attached(call.caller.name, hello.trains):
            async for notice in self.presence.notices():
                await call.send(notice)

    @allow(Role.DEVICE)
    async def put_key(self, parts: AsyncIterator[KeyPart], call: Call) -> Stored:
        signed, evaluation = b"", bytearray()
        async for part in parts:
            signed = signed or part.note
            evaluation += part.evaluation_keys
            if len(evaluation) > MAX_KEY_BYTES:
                raise InputError(f"evaluation keys may take at most {MAX_KEY_BYTES >> 20} MiB")
        note, keys = records.checked_note(signed, call.caller), bytes(evaluation)
        if records.digest(keys) != note.evaluation_digest:
            raise IntegrityError("the evaluation keys are not those that the note names")
        await to_thread(self.store.add_key, note, call.caller, signed, keys)
        return Stored()

    @allow(Role.DEVICE)
    async def submit(self, record: Record, call: Call) -> Stored:
        header = records.checked_header(record.header, call.caller)
        if records.digest(record.body) != header.body_digest:
            raise IntegrityError("the record's body is not the one that was signed")
        number = await to_thread(self.store.add_record, header.label, record.header, record.body)
        if number is not None:
            self.pool.add(number)
        return Stored()
