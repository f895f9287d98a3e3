"""What each of gRPC's status codes does to a record, from a server that answers as it is told."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from msgspec.structs import replace

from hushfleet.access.bundles import Address, CloudBundle
from hushfleet_edge.uplink.connection import CloudConnection
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.token_bucket import TokenBucket
from hushfleet_edge.uplink.uploader import Uploader
from hushfleet_protos import devices_pb2_grpc
from hushfleet_protos.devices_pb2 import Record, Stored
from simulated import ToldClock

FINAL = {StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION}  # the second, with no key


class Devices(devices_pb2_grpc.DevicesServicer):
    """Fails on the record `bad`. The uploader stops once `last` is stored."""

    def __init__(self, code):
        self.code, self.stopped, self.seconds = code, threading.Event(), {}
        self.stopped.wait = lambda _: None  # no pause between attempts

    def CheckIn(self, report, context):
        return Stored()

    def Submit(self, record, context):
        self.seconds[record.header] = context.time_remaining()
        if record.header == b"bad":
            context.abort(self.code, "no")
        if len(self.seconds) == 4:
            self.stopped.set()
        return Stored()

    PutKey = Attach = None


@pytest.fixture(scope="module")
def parties(released):
    cloud = CloudBundle.load(released.folder / "cloud.bundle").credentials
    return cloud, released.enroll("uploader").credentials


def deliver(parties, folder, code, body=b""):
    (cloud, device), devices = parties, Devices(code)
    server = grpc.server(ThreadPoolExecutor(1))
    devices_pb2_grpc.add_DevicesServicer_to_server(devices, server)
    tls = grpc.ssl_server_credentials([(cloud.key, cloud.certificate)])
    device = replace(device, cloud=Address("127.0.0.1", server.add_secure_port("127.0.0.1:0", tls)))
    server.start()
    (outbox := Outbox(folder, clock=ToldClock(lambda: 0))).open()
    for name in (b"a", b"b", b"c", b"bad"):
        outbox.add(Record(header=name, body=body))
    uploader = Uploader(outbox, TokenBucket(None, outbox), lambda: (b"", 1), devices.stopped)
    ended = threading.Event()

    def work(cloud):
        uploader.deliver(cloud)  # it returns only once it is stopped
        ended.set()

    connection = CloudConnection(work, lambda: device, devices.stopped)
    assert ended.wait(150)
    connection.close()
    server.stop(0)
    return outbox, devices


@pytest.mark.parametrize("code", [code for code in StatusCode if code != StatusCode.OK])
def test_no_failure_loses_a_record_or_holds_up_the_others(parties, tmp_path, code):
    outbox, _ = deliver(parties, tmp_path, code)
    assert (outbox.backlog, outbox.dropped, outbox.rejected) == (1, 0, code in FINAL)
    assert outbox.take() is None  # it has been put off


def test_a_large_record_has_time_to_cross_a_slow_link(parties, tmp_path):
    _, devices = deliver(parties, tmp_path, StatusCode.INVALID_ARGUMENT, bytes(10**6))
    assert devices.seconds[b"a"] > 8 * 10**6 / 20_000
