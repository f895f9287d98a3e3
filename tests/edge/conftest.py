"""One cloud and one release for all these tests, and a device for each."""

import itertools
import os
import re
import signal
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import tomli_w
from msgspec.structs import replace

from hushfleet.access.bundles import Address, DeviceBundle
from hushfleet.support import processes
from hushfleet_cli.demo import machines
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.progress import Progress
from support import SCHEMA, Fleet, json_lines

CRASH = re.compile(r"Traceback .*\n  File ")
NUMBERS = itertools.count()
PATIENCE_S = 150  # only a failure waits this long. It outlasts the agent's longest backoff.
# Unless a test asks for them, no beat and no silence comes, however slowly it runs.
NO_BEAT = {"uplink": {"max_delay": 86_400, "report_every": 86_400}, "events": {"silence": 0}}


class Pi:
    """An enrolled device, whose agent runs as `hushfleet edge run` in a process of its own."""

    def __init__(self, fleet, **settings):
        self.fleet, self.name, self.process = fleet, f"pi{next(NUMBERS)}", None
        self.stem = fleet.folder / self.name
        self.toml, self.state = self.path(".toml"), self.path(".state")
        self.data = self.path(".csv")
        self.identity = fleet.enroll(self.name).credentials.identity
        self.configure(**settings)

    def path(self, suffix):
        return self.stem.with_suffix(suffix)

    def configure(self, **settings):
        defaults = {"bundle": f"{self.name}.bundle", "source": {"follow": self.data.name}}
        tables = {name: NO_BEAT[name] | settings.get(name, {}) for name in NO_BEAT}
        self.toml.write_text(tomli_w.dumps(defaults | settings | tables))

    def change_credentials(self, **changes):
        bundle = DeviceBundle.load(self.path(".bundle"))
        moved = replace(bundle, credentials=replace(bundle.credentials, **changes))
        self.path(".bundle").write_bytes(moved.to_bytes())

    @staticmethod
    def lines(count, seed=0):
        rows = np.random.default_rng(seed).normal(size=(count, 3))
        return "".join(f"{x:.3f},{y:.3f},{z:.3f}\n" for x, y, z in rows)

    def grow(self, windows):
        """Add the rows of this many more windows to the followed file."""
        new = not self.data.exists()
        with self.data.open("a") as file:
            rows = SCHEMA.hop * (windows + new)
            file.write("x,y,z\n" * new + self.lines(rows, seed=file.tell()))

    def start(self, *options):
        arguments = ["edge", "run", str(self.toml), *options]
        self.process = processes.spawn(machines._command, self.stem, arguments)

    @property
    def has_ended(self):
        return self.process is not None and self.process.exit_code is not None

    def stop(self, how=signal.SIGTERM):
        if self.process and not self.has_ended:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, how)
            self.until(lambda: self.has_ended)

    def run_until_released(self):
        self.start()
        self.until(lambda: "using release" in self.log)
        self.stop()

    def run_once(self, code=0):
        self.start("--once")
        self.until(lambda: self.has_ended)
        assert self.process.exit_code == code, self.log

    def until(self, done):
        deadline = time.monotonic() + PATIENCE_S
        while not done():
            assert time.monotonic() < deadline, self.log
            assert not self.has_ended or done(), self.log
            time.sleep(0.02)

    @property
    def log(self):
        text = self.fleet.log(self.name)
        assert not CRASH.search(text), text
        return text

    @property
    def answers(self):
        text = self.path(".out").read_text() if self.path(".out").exists() else ""
        return json_lines(text[: text.rfind("\n") + 1])

    @property
    def progress(self):
        return Outbox(self.state).load(Progress) or Progress()

    @property
    def queue(self):
        return sorted(self.state.glob("queue/[0-9]*"))

    @property
    def status(self):
        return next(device for device in self.fleet.devices() if device.device == self.name)

    def read(self):
        self.fleet.settle()
        return self.fleet.physio.answers([self.name])


class Cable:
    """A link to one of the test's servers that can be cut, or stalled after so many more bytes."""

    def __init__(self, cloud):
        self._cloud, self._ends, self._lock = cloud, [], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        self.plugged, self.stall_after, self.sent = True, float("inf"), 0
        self.lifetime_bytes = float("inf")  # each connection drops once it has carried so many
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        with self._lock:  # or a connection that is being made would outlive the cut
            self.plugged, ends, self._ends = False, self._ends, []
        for end in ends:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)
        self.stall_after = float("inf")

    def close(self):
        self._ends.append(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                with self._lock:
                    if not self.plugged:
                        near.close()
                        continue
                    far = socket.create_connection((self._cloud.host, self._cloud.port))
                    self._ends += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, outgoing):
        carried = 0
        with suppress(OSError):
            while data := source.recv(2**16):
                if (carried := carried + len(data)) > self.lifetime_bytes:
                    source.shutdown(socket.SHUT_RDWR)
                    break
                self.sent += len(data) * outgoing
                while self.sent > self.stall_after:
                    time.sleep(0.01)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.release = fleet.release_untrained()
        fleet.physio = fleet.grant("physio", "role:physio", "site:test")
        yield fleet


@pytest.fixture
def pi(released):
    device = Pi(released)
    yield device
    device.stop(signal.SIGKILL)
    assert not CRASH.search(device.log)


@pytest.fixture
def cable_to():
    with ExitStack() as cables:
        yield lambda address: cables.enter_context(closing(Cable(address)))


@pytest.fixture
def cable(released, pi, cable_to):
    link = cable_to(released.owner.admin.cloud)
    pi.change_credentials(cloud=link.address)
    return link


@pytest.fixture
def full(released):
    """The windows in a full request."""
    return released.release.windows_per_request
