"""Handing out encrypted results, and the fleet's status."""

from asyncio import to_thread
from dataclasses import dataclass

from hushfleet.access.certificates import Role
from hushfleet.errors import InputError
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_protos import reading_pb2 as pb


@dataclass(frozen=True)
class Reading:
    store: Store
    presence: Presence

    @allow(Role.READER, Role.OWNER)
    async def read(self, query: pb.ReadQuery, call: Call) -> None:
        known = await to_thread(self.store.device_names)
        if strangers := set(query.devices).difference(known):
            raise InputError(f"no device named {min(strangers)!r} has been in touch")
        for device in dict.fromkeys(query.devices or known):
            await self._send_results(device, call)

    @allow(Role.OWNER)
    async def get_status(self, query: pb.StatusQuery, call: Call) -> pb.Status:
        rows, connected = await to_thread(self.store.summary), self.presence.devices()
        devices = [
            pb.DeviceStatus(connected=row.name in connected, **row._asdict()) for row in rows
        ]
        notice = self.presence.notice
        return pb.Status(release=notice.release, job=notice.job, devices=devices)

    async def _send_results(self, device: str, call: Call) -> None:
        after, sent = 0, set()
        while page := await to_thread(self.store.page, device, after):
            for after, key_id, header, reply, failure in page:  # noqa: B007
                if key_id not in sent:
                    sent.add(key_id)
                    key = await to_thread(self.store.key, key_id)
                    stored = pb.StoredKey(id=key_id, note=key.note, certificate=key.certificate)
                    await call.send(pb.ReadItem(key=stored))
                result = pb.Result(key_id=key_id, header=header, reply=reply, failure=failure)
                await call.send(pb.ReadItem(result=result))
