"""What the cloud takes in from a caller, and what it does not."""

import contextlib
import select
import socket
import threading

import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.pki.credentials import Address
from hushfleet.support.errors import Overloaded, Refused
from hushfleet.transport import PROTOCOL, Link
from hushfleet_cloud import limits
from hushfleet_owner import changes
from hushfleet_protos.devices_pb2 import Hello, Record, Report
from support import Fleet, hushfleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("gate")) as running:
        yield running


def test_a_refused_callers_message_is_never_taken_in(fleet):
    gone, carried = fleet.enroll("gone").credentials, []
    changes.revoke(fleet.owner, "gone")

    def relay(door):
        with (
            door.accept()[0] as near,
            socket.create_connection((gone.cloud.host, gone.cloud.port)) as far,
            contextlib.suppress(ConnectionError),
        ):
            while data := (side := select.select([near, far], [], [])[0][0]).recv(2**16):
                carried.append(len(data))
                (far if side is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as door:
        threading.Thread(target=relay, args=[door], daemon=True).start()
        with (
            pytest.raises(Refused),
            Link(replace(gone, cloud=Address(*door.getsockname()))) as cloud,
        ):
            cloud.devices.Submit(Record(body=bytes(2**25)))
    assert 0 < sum(carried) < 2**18


def test_one_caller_cannot_hold_calls_open_without_end(fleet):
    greedy, other = (fleet.enroll(name).credentials for name in ("greedy", "other"))
    with Link(greedy) as held, Link(other) as unaffected:
        streams = [held.devices.Attach(Hello(protocol=PROTOCOL)) for _ in range(limits.OPEN_CALLS)]
        [next(stream) for stream in streams]
        with pytest.raises(Overloaded), Link(greedy) as cloud:
            cloud.devices.CheckIn(Report())
        unaffected.devices.CheckIn(Report())


@pytest.mark.parametrize(("sent", "fault"), [([b"\xff"], "not a Report"), ([], "no request")])
def test_a_malformed_call_is_named(fleet, sent, fault):
    device = fleet.enroll(f"pi{len(sent)}").credentials
    with pytest.raises(hf.CloudError, match=fault), Link(device) as cloud:
        cloud._channel.stream_unary("/hushfleet.v1.Devices/CheckIn")(iter(sent))


def test_a_long_fault_still_arrives(fleet):
    with pytest.raises(hf.CloudError, match="no device named"):
        fleet.grant("physio", "x").answers("\N{RUNNER}" * 100_000)


def test_a_second_cloud_gets_neither_the_port_nor_another_fleets_data(fleet, tmp_path):
    again = hushfleet("cloud", "serve", "--data", tmp_path, cwd=fleet.folder, check=False)
    assert "cannot listen on" in again.stderr
    Fleet(tmp_path / "other")
    other = hushfleet("cloud", "serve", "--data", fleet.data, cwd=tmp_path / "other", check=False)
    assert "another fleet's data" in other.stderr
