"""Thousands of devices on one event loop. Each makes the agent's calls, on its two connections."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import grpc

from hushfleet import transport
from hushfleet.access.pki.certificates import CLOUD_NAME
from hushfleet.support.retry import Backoff
from hushfleet_edge.uplink.connection import LASTING_S, MAX_BACKOFF_S
from hushfleet_protos.devices_pb2 import Hello, KeyPart, Record, Report
from hushfleet_protos.devices_pb2_grpc import DevicesStub
from simulated import Device, Sealed


class LiveDevice:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.attached = False
        self.unsent = 0
        self._acknowledgement = device.sealer.adopt(device.bundle.device_policy)
        self._queue = asyncio.Queue[Sealed]()
        self._sending: Sealed | None = None

    def add(self, record: Sealed) -> None:
        self.unsent += 1
        self._queue.put_nowait(record)

    async def run(self) -> None:
        await asyncio.gather(self._connected(self._listen), self._connected(self._deliver))

    async def _connected(self, work: Callable[[DevicesStub], Awaitable[None]]) -> None:
        credentials = self.device.bundle.credentials
        tls = grpc.ssl_channel_credentials(
            credentials.authority, credentials.key, credentials.certificate
        )
        named = "grpc.ssl_target_name_override", CLOUD_NAME
        options = [*transport.OPTIONS, transport.NARROW, named]
        backoff = Backoff(first_s=0.5, longest_s=MAX_BACKOFF_S)
        while True:
            began = time.monotonic()
            async with grpc.aio.secure_channel(str(credentials.cloud), tls, options) as channel:
                with contextlib.suppress(grpc.RpcError):
                    await work(DevicesStub(channel))
            if time.monotonic() - began > LASTING_S:
                backoff.reset()
            await asyncio.sleep(backoff.next_pause())

    async def _listen(self, cloud: DevicesStub) -> None:
        try:
            async for _ in cloud.Attach(Hello(protocol=transport.PROTOCOL)):
                self.attached = True
        finally:
            self.attached = False

    async def _deliver(self, cloud: DevicesStub) -> None:
        status = Report(acknowledgement=self._acknowledgement, release=self.device.release.version)
        await cloud.CheckIn(status, timeout=transport.CALL_TIMEOUT_S)
        overload = Backoff(first_s=0.5, longest_s=MAX_BACKOFF_S)
        while True:
            record = self._sending = self._sending or await self._queue.get()
            try:
                for key in list(self.device.unsent_keys):  # only ones with no evaluation keys
                    await cloud.PutKey(iter([KeyPart(note=key.note)]))
                    self.device.unsent_keys.remove(key)
                message = Record(header=record.header, body=record.body)
                await cloud.Submit(message, timeout=transport.CALL_TIMEOUT_S)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise
                await asyncio.sleep(overload.next_pause())
            else:
                overload.reset()
                self._sending = None
                self.unsent -= 1
