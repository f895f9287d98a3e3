"""Keys and releases cross a link that keeps dropping, and a quiet connection is kept alive."""

import contextlib
import threading
from unittest import mock

import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet import transport
from hushfleet.support.errors import UnknownKey, Unreachable
from hushfleet.transport import SMALLEST_PIECE_BYTES, Link
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.pieces import ReleaseDownload
from hushfleet_edge.uplink.token_bucket import TokenBucket
from hushfleet_edge.uplink.uploader import Uploader
from hushfleet_protos.devices_pb2 import KeyPart, Record, Report
from servers import wait_until
from simulated import Device, SkippingClock


def through(cable, bundle):
    return replace(bundle.credentials, cloud=cable.address)


def test_a_key_resumes_and_a_report_does_not_wait_for_it(released, cable_to, tmp_path):
    device, cable = (
        Device(released.enroll("patchy"), released.release),
        cable_to(released.owner.admin.cloud),
    )
    request, report = device.seal(), device.seal_report()
    [key] = device.keys
    (outbox := Outbox(tmp_path, clock=(clock := SkippingClock()))).open()
    outbox.add_key(key)
    outbox.add(Record(header=request.header, body=request.body))
    cable.lifetime_bytes = len(key.evaluation) // 4
    stopped = threading.Event()
    stopped.wait = lambda _: stopped.set() if outbox.delivered else clock.skip(3600)
    uploader = Uploader(outbox, TokenBucket(None, outbox), lambda: (b"", 1), stopped)

    backlogs = []
    while not stopped.is_set():
        assert len(backlogs) < 30
        try:
            with Link(through(cable, device.bundle)) as cloud:
                uploader.deliver(cloud)
        except Unreachable:
            if not backlogs:
                outbox.add(Record(header=report.header, body=report.body), urgent=True)
            backlogs.append(outbox.backlog)
    assert backlogs[:3] == [2, 1, 1]  # the report left on the next link, and the request much later
    assert cable.sent < 3 * len(key.evaluation)
    released.settle()
    assert released.physio.answers("patchy")["by"].to_list() == ["cloud"] * 3 + ["device"] * 3


def test_pieces_that_are_unfit_are_refused_and_the_upload_can_start_again(released):
    device = Device(released.enroll("careless"), released.release)
    request = device.seal()
    [key] = device.keys
    size = len(key.evaluation)

    def put(piece, offset=0, size=size):
        part = KeyPart(note=key.note, evaluation_keys=piece, offset=offset, size=size)
        with device.link() as cloud:
            stored = cloud.devices.PutKey(iter([part]))
        return stored.resume_at if stored.HasField("resume_at") else None

    first = key.evaluation[:SMALLEST_PIECE_BYTES]
    assert [put(first), put(first), put(first, offset=size // 2)] == [len(first)] * 3
    with pytest.raises(UnknownKey, match="have not all come"), device.link() as cloud:
        cloud.devices.Submit(Record(header=request.header, body=request.body))
    for arguments, fault in {
        (b"small", len(first)): "at least 8192 bytes",
        (first, size): "within its key",
        (first, 0, 2**40): "at most 256 MiB",
        (bytes(size - len(first)), len(first)): "are not those",
    }.items():
        with pytest.raises(hf.CloudError, match=fault):
            put(*arguments)
    assert [put(b""), put(key.evaluation), put(b"")] == [0, None, None]


def test_a_release_resumes(released, cable_to):
    cable, download = cable_to(released.owner.admin.cloud), ReleaseDownload()
    signed = released.owner.release_path(released.release.version).read_bytes()
    credentials = through(cable, released.enroll("remote"))
    cable.lifetime_bytes = 2 * SMALLEST_PIECE_BYTES
    assert len(signed) > cable.lifetime_bytes
    for _ in range(len(signed) // SMALLEST_PIECE_BYTES + 1):
        with contextlib.suppress(Unreachable), Link(credentials) as cloud:
            assert download.finish(cloud, released.release.version) == signed
            return
    pytest.fail("the download never ended")


def test_a_connection_with_no_call_open_is_pinged(released, cable_to):
    cable = cable_to(released.owner.admin.cloud)
    hasty = dict(transport.OPTIONS) | {"grpc.keepalive_time_ms": 500}
    with (
        mock.patch.object(transport, "OPTIONS", hasty.items()),
        Link(through(cable, released.enroll("quiet"))) as cloud,
    ):
        cloud.devices.CheckIn(Report())
        for _ in range(2):  # since the first bytes may only end the call
            sent = cable.sent
            wait_until(lambda sent=sent: cable.sent > sent, "a ping", 60)
