"""The real cloud and the real trainer's loop, over gRPC, with devices as threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from flwr.app import Message
from msgspec.structs import replace

import hushfleet as hf
from hushfleet import link
from hushfleet.federation import protocol
from hushfleet.models.settings import Shape, Training
from hushfleet.owner.training import train
from hushfleet_edge import client_app, trainer
from support import RECIPE, write_site

TINY = replace(RECIPE, model=Shape(filters=4, blocks=1))
DEADLINE_S = 15


class Died(hf.Error):
    """Ends a trainer's loop, and its stream."""


class Devices:
    def __init__(self, fleet, count, monkeypatch):
        self.fleet, self.before, self.threads = fleet, lambda n, step: None, []
        site, turn = write_site(fleet.folder / "site", 0, 120), threading.Lock()
        for n in range(count):
            fleet.enroll(f"pi{n}", training={"data": str(site)})

        def app(message: Message, context):
            self.before(int(threading.current_thread().name), protocol.request(message))
            with turn:
                return client_app.app(message, context)

        monkeypatch.setattr(trainer, "app", app)

    def start(self, numbers):
        for n in numbers:
            path = self.fleet.folder / f"pi{n}.toml"
            self.threads.append(
                threading.Thread(None, trainer.take_part, str(n), [path], daemon=True)
            )
            self.threads[-1].start()

    def run(self, numbers, settings, report=lambda report: None):
        starts = self.fleet.log("cloud").count("starts at")
        with ThreadPoolExecutor() as pool:
            job = pool.submit(train, self.fleet.owner, replace(TINY, training=settings), report)
            self.fleet.wait(
                lambda: self.fleet.log("cloud").count("starts at") > starts, "the job", 60
            )
            self.start(numbers)
            return job.result()

    def have_left(self):
        for thread in self.threads:
            thread.join(30)
        return not any(thread.is_alive() for thread in self.threads)


def test_fifty_devices_with_five_dead_one_slow_and_a_restart_in_round_3(fleet, monkeypatch):
    devices, rounds = Devices(fleet, 51, monkeypatch), {}
    steps = (
        protocol.Task,
        protocol.Cohort,
        protocol.Delivered,
        protocol.Survivors,
        protocol.Signatures,
    )
    restarted, awake = threading.Lock(), threading.Event()

    def before(n, step):
        if isinstance(step, protocol.Task):
            rounds[n] = step.number
        if n < 5 and rounds[n] == 1 and isinstance(step, steps[n]):
            raise Died("unplugged")
        if n == 5 and rounds[n] == 2:
            awake.wait()
        if rounds[n] == 3 and isinstance(step, protocol.Survivors) and restarted.acquire(False):
            fleet.kill("cloud")
            awake.set()
            fleet.start_cloud()
            devices.start([50])  # it joins late

    devices.before, reports = before, []
    settings = Training(rounds=4, steps=1, batch=4, min_devices=40, round_timeout_s=DEADLINE_S)
    model = devices.run(range(50), settings, reports.append)
    assert [report.number for report in reports] == [1, 2, 3, 4]
    first, second, third, fourth = (report.devices for report in model.rounds)
    assert 40 <= first <= 47
    assert (second, third) == (44, 0)  # round 3 was masked and never opened, so it is not repeated
    assert fourth >= 44
    assert model.validation.windows
    assert devices.have_left()


def test_training_may_outlast_the_keepalive(fleet, monkeypatch):
    brisk = {"grpc.keepalive_time_ms": 1000, "grpc.keepalive_timeout_ms": 1000}
    monkeypatch.setattr(link, "OPTIONS", tuple((dict(link.OPTIONS) | brisk).items()))
    devices = Devices(fleet, 3, monkeypatch)
    devices.before = lambda n, step: time.sleep(2.5 * (getattr(step, "number", 0) == 1))
    assert devices.run(range(3), Training(rounds=1, steps=1)).rounds[0].devices == 3


def test_ctrl_c_stops_a_job_and_a_cut_off_command_follows_it_again(fleet, monkeypatch):
    devices, settings = Devices(fleet, 3, monkeypatch), Training(rounds=30, steps=1)

    def raising(error):
        def report(_):
            raise error

        return report

    with pytest.raises(KeyboardInterrupt):
        devices.run(range(3), replace(settings, rounds=10_000), raising(KeyboardInterrupt))
    assert devices.have_left()

    with pytest.raises(SystemExit):
        devices.run(range(3), settings, raising(SystemExit))
    assert devices.have_left()
    assert len(train(fleet.owner, replace(TINY, training=settings), lambda _: None).rounds) == 30
    assert fleet.log("cloud").count("starts at") == 2
