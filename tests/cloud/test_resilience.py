"""Failures, limits and probes."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.bundles import Address, CloudBundle
from hushfleet.ml import cloud_plan, export
from hushfleet.support.errors import Overloaded, Refused, Unreachable
from hushfleet.transport import PROTOCOL, Link
from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud import limits, metrics
from hushfleet_cloud.inference import worker
from hushfleet_cloud.store import Store, tables
from hushfleet_owner import changes
from hushfleet_protos.devices_pb2 import Hello
from servers import balancer_config
from simulated import Device
from support import ROOT, Fleet, http_status

PHYSIO = "role:physio", "site:test"


def fetch(address, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{address}{path}", timeout=10).read().decode()


def has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


def workers_of(fleet, name="cloud"):
    pid = fleet.pid(name)
    children = [
        c for t in Path(f"/proc/{pid}/task").iterdir() for c in (t / "children").read_text().split()
    ]
    return [int(c) for c in children if b"import _serve" in Path(f"/proc/{c}/cmdline").read_bytes()]


def test_probes_metrics_a_direct_call_and_a_dead_worker(tmp_path, new_interpreters):
    fleet, probes = Fleet(tmp_path), free_address()
    try:
        fleet.start_cloud("--metrics", probes.port)
        release = fleet.release_untrained()
        device = Device(fleet.enroll("pi"), release)
        device.send(), fleet.settle()
        os.kill(*workers_of(fleet), signal.SIGKILL)

        example = [sys.executable, ROOT / "examples/infer.py", tmp_path / "pi.bundle"]
        stage = export.network_from(release.job_config, release.weights).cloud
        expected = stage(torch.zeros(1, *release.plan.contract.request.shape))[0, :, 0].detach()
        found = json.loads(subprocess.check_output(example))
        np.testing.assert_allclose(found, expected, atol=cloud_plan.MAX_SCORE_ERROR)

        with device.link() as cloud:
            check = health_pb2_grpc.HealthStub(cloud._channel).Check(
                health_pb2.HealthCheckRequest()
            )
        assert check.status == check.SERVING
        assert fetch(probes, "/readyz") == fetch(probes, "/livez") == ""
        metrics = fetch(probes, "/metrics")
        assert "hushfleet_worker_deaths_total 1.0" in metrics
        assert 'hushfleet_calls_total{code="OK",method="Infer"} 1.0' in metrics

        with (
            pytest.raises(hf.CloudError, match="Upgrade Hushfleet on the cloud"),
            device.link() as cloud,
        ):
            next(cloud.devices.Attach(Hello(protocol=PROTOCOL + 1)))
        process = fleet._running["cloud"]
    finally:
        fleet.__exit__()
    assert process.exit_code == 0
    assert all(json.loads(line)["level"] != "error" for line in fleet.log("cloud").splitlines())


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
def test_probes_are_served_on_ipv6():
    address = Address.parse(f"[::1]:{free_address().port}")
    metrics.serve(address, ready=lambda: False)
    assert [http_status(address, path) for path in ("/livez", "/readyz")] == [200, 503]


def test_a_record_that_keeps_stopping_workers_is_set_aside(fleet):
    device = Device(fleet.enroll("pi"), fleet.release_untrained())
    device.send(), device.send()
    fleet.kill("cloud")
    store = Store(fleet.data)
    store.database.run(tables.results.delete(), tables.tasks.delete())
    assert store.tasks.rescore(1, [1], []) == 2

    for _ in range(worker.ATTEMPTS):  # a worker takes the first, and dies
        assert store.tasks.claim("doomed").record == 1
        store.tasks.hold("doomed", 0)
    survivor = worker.Worker("next", CloudBundle.load(fleet.folder / "cloud.bundle"), store)
    assert [survivor.answer_next() for _ in range(3)] == [True, True, False]

    fleet.start_cloud()
    physio = fleet.grant("physio", *PHYSIO)
    assert physio.answers().filter(by="cloud")["window"].to_list() == [3, 4, 5]
    assert "set aside" in str(*physio.unread)
    assert fleet.devices()[0].failed == 1


def test_limits_push_back_on_one_device_and_not_on_another():
    clock = SimpleNamespace(monotonic=lambda: 0)
    gate = limits.Limits(clock)

    def admitted(device, size=1):
        try:
            with gate.admitting(device, size):
                return True
        except Overloaded:
            return False

    assert sum(admitted("loud") for _ in range(2000)) == pytest.approx(limits.RECORD_BURST, abs=1)
    assert admitted("quiet")
    clock.monotonic = lambda: 1
    assert sum(admitted("loud") for _ in range(99)) == pytest.approx(limits.RECORDS_A_SECOND, abs=1)
    with pytest.raises(hf.InputError, match="at most 16 MiB"):
        admitted("quiet", 2**24 + 1)
    with contextlib.ExitStack() as stack:
        for name in range(8):
            assert admitted(str(name))
            [stack.enter_context(gate.admitting(str(name), 1)) for _ in range(8)]
            assert not admitted(str(name))
        assert not admitted("quiet")


@pytest.mark.skipif(not shutil.which("haproxy"), reason="needs HAProxy")
def test_two_replicas_lose_nothing_when_one_is_killed_under_load(tmp_path, postgres):
    fleet, addresses = Fleet(tmp_path, postgres), {"a": free_address(), "b": free_address()}
    config = balancer_config(tmp_path, fleet.owner.ledger.cloud, addresses.values())
    balancer = subprocess.Popen(["haproxy", "-db", "-f", config])
    try:
        for name, address in addresses.items():
            fleet.start_cloud("--listen", address, name=name)
        fleet.wait(lambda: "listening" in fleet.log("b"), "the second replica", 60)
        assert ["coordinates" in fleet.log(name) for name in "ab"] == [True, False]
        release, acknowledged = fleet.release_untrained(), []
        devices = [Device(fleet.enroll(f"pi{n}"), release) for n in range(3)]

        # A revocation through one replica reaches a stream on the other.
        gone = Device(fleet.enroll("gone"), release).bundle.credentials
        with pytest.raises(Refused), Link(replace(gone, cloud=addresses["b"])) as cloud:  # noqa: PT012
            notices = cloud.devices.Attach(Hello(protocol=PROTOCOL), timeout=60)
            next(notices)
            through_a = replace(fleet.owner.admin, cloud=addresses["a"])
            with mock.patch.object(type(fleet.owner), "admin", through_a):
                changes.revoke(fleet.owner, "gone")
            list(notices)

        def deliver(device):
            for record in [device.seal() for _ in range(8)]:
                for _ in range(100):
                    with contextlib.suppress(Unreachable):
                        acknowledged.append(device.send(record))
                        break
                    time.sleep(0.1)

        threads = [threading.Thread(target=deliver, args=[device]) for device in devices]
        [thread.start() for thread in threads]
        fleet.wait(lambda: len(acknowledged) >= 6, "some load", 120)
        fleet.kill("a")
        [thread.join() for thread in threads]
        assert len(acknowledged) == 24

        # Wind on the clock of the dead worker's lease.
        Store(postgres).database.run(tables.tasks.update().values(leased_until=0))
        fleet.settle()
        physio = fleet.grant("physio", *PHYSIO)
        assert physio.answers()["window"].to_list() == list(range(24)) * 3
        assert not physio.unread
        fleet.wait(lambda: "coordinates" in fleet.log("b"), "the other to take over", 60)
    finally:
        balancer.kill()
        fleet.__exit__()
