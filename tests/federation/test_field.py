"""The real cloud and the real trainer's loop, over gRPC, with devices as threads."""

import contextlib
import sys
import threading
import time
from concurrent.futures import Future

import pytest
from flwr.app import Message
from msgspec.structs import replace

import hushfleet as hf
from hushfleet import transport
from hushfleet.federation import lifetime, messages
from hushfleet.federation.messages import StartSum
from hushfleet.job import Checkpoint
from hushfleet.ml import export
from hushfleet.ml.config import JobConfig
from hushfleet.ml.job_file import ModelTable, TrainingTable
from hushfleet.secagg import protocol
from hushfleet.support import formats
from hushfleet.support.formats import Document
from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud.store import Store, tables
from hushfleet_edge import client_app
from hushfleet_edge.training import supervisor, trainer
from hushfleet_owner.training import train
from support import JOB_CONFIG, write_site

TINY = replace(JOB_CONFIG, model=ModelTable(filters=4, blocks=1).signed())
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
            self.before(int(threading.current_thread().name), messages.request(message))
            with turn:
                return client_app.app(message, context)

        monkeypatch.setattr(trainer, "build_app", lambda: app)

    def start(self, numbers):
        for n in numbers:
            path = self.fleet.folder / f"pi{n}.toml"
            self.threads.append(
                threading.Thread(None, trainer.take_part, str(n), [path], daemon=True)
            )
            self.threads[-1].start()

    def submit(self, numbers, settings, report=lambda report: None):
        def on_round(update):
            if update.round:
                report(update.round)

        starts, job = self.fleet.log("cloud").count("starts at"), Future()

        def follow():
            try:
                job_config = replace(TINY, training=settings)
                job.set_result(train(self.fleet.owner, job_config, on_round))
            except BaseException as error:
                job.set_exception(error)

        threading.Thread(target=follow, daemon=True).start()
        self.wait(job, lambda: self.fleet.log("cloud").count("starts at") > starts)
        self.start(numbers)
        return job

    def wait(self, job, done=lambda: False):
        """The owner and the devices would wait ten minutes for a dead cloud. This fails at once."""
        self.fleet.wait(lambda: job.done() or done(), "the job", 300)
        return job.result() if job.done() else None

    def run(self, *arguments):
        return self.wait(self.submit(*arguments))

    def have_left(self):
        for thread in self.threads:
            thread.join(30)
        return not any(thread.is_alive() for thread in self.threads)


def test_fifty_devices_with_five_dead_one_slow_and_a_restart_in_round_3(fleet, monkeypatch):
    devices, rounds = Devices(fleet, 51, monkeypatch), {}
    steps = (
        StartSum,
        protocol.Cohort,
        protocol.Delivered,
        protocol.Survivors,
        protocol.Signatures,
    )
    reached, killed = threading.Event(), threading.Event()

    def before(n, step):
        if isinstance(step, StartSum):
            rounds[n] = step.number
        rounds.setdefault(n, 0)
        if n < 5 and rounds[n] == 1 and isinstance(step, steps[n]):
            raise Died("unplugged")
        if n == 5 and rounds[n] == 2:
            killed.wait()
        if rounds[n] == 3 and isinstance(step, protocol.Survivors):
            reached.set()
            killed.wait()

    devices.before, reports = before, []
    settings = TrainingTable(
        rounds=4, steps=1, batch=4, min_devices=40, round_timeout_s=DEADLINE_S
    ).signed()
    job = devices.submit(range(50), settings, reports.append)
    devices.wait(job, reached.is_set)
    fleet.kill("cloud")
    killed.set()
    fleet.start_cloud()
    devices.start([50])  # it joins late
    model = devices.wait(job)
    assert [report.number for report in reports] == [1, 2, 3, 4]
    first, second, third, fourth = (report.devices for report in model.rounds)
    assert 40 <= first <= 47
    assert (second, third) == (44, 0)  # round 3 was masked and never opened, so it is not repeated
    assert fourth >= 44
    assert model.validation.windows
    assert devices.have_left()


def pause_in_round_2(devices, numbers, start_others=lambda: None):
    """Start a job, and return it with what lets it go on."""
    reached, go_on = threading.Event(), threading.Event()

    def before(n, step):
        if getattr(step, "number", 0) == 2:
            reached.set()
            go_on.wait()

    devices.before = before
    job = devices.submit(numbers, TrainingTable(rounds=3, steps=1).signed())
    start_others()
    devices.wait(job, reached.is_set)
    return job, go_on.set


def test_a_job_moves_to_another_replica(fleet, monkeypatch):
    devices = Devices(fleet, 3, monkeypatch)
    other = free_address()
    connect = transport.Link.__init__
    fleet.start_cloud("--listen", other, name="other")
    job, go_on = pause_in_round_2(devices, range(3))
    fleet.wait(lambda: "listening" in fleet.log("other"), "the other replica", 60)
    assert "starts at" not in fleet.log("other")
    fleet.kill("cloud")
    # As a balancer would, and as the lease would in a few seconds.
    monkeypatch.setattr(
        transport.Link, "__init__", lambda to, c, *rest: connect(to, replace(c, cloud=other), *rest)
    )
    Store(fleet.data).database.run(tables.leases.update().values(until=0))
    go_on()
    assert [report.devices for report in devices.wait(job).rounds] == [3, 3, 3]
    assert "starts at round 2" in fleet.log("other")


def test_a_trainer_that_dies_is_started_again(fleet, monkeypatch):
    monkeypatch.setattr(supervisor, "RETRY_S", 0.1)
    devices = Devices(fleet, 3, monkeypatch)
    with contextlib.closing(supervisor.Supervisor(fleet.folder / "pi2.toml")) as third:
        job, go_on = pause_in_round_2(devices, range(2), lambda: third.want(1))
        third._process.kill()
        go_on()
        assert [report.devices for report in devices.wait(job).rounds] == [3, 3, 3]


def test_training_may_outlast_the_keepalive(fleet, monkeypatch):
    brisk = {"grpc.keepalive_time_ms": 1000, "grpc.keepalive_timeout_ms": 1000}
    monkeypatch.setattr(transport, "OPTIONS", tuple((dict(transport.OPTIONS) | brisk).items()))
    devices = Devices(fleet, 3, monkeypatch)
    devices.before = lambda n, step: time.sleep(2.5 * (getattr(step, "number", 0) == 1))
    assert devices.run(range(3), TrainingTable(rounds=1, steps=1).signed()).rounds[0].devices == 3


def test_ctrl_c_stops_a_job_and_a_cut_off_command_follows_it_again(fleet, monkeypatch):
    devices, settings = Devices(fleet, 3, monkeypatch), TrainingTable(rounds=30, steps=1).signed()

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
    news = []
    train(fleet.owner, replace(TINY, training=settings), news.append)
    assert news[1].text.startswith("3 devices have joined")
    assert [update.round.number for update in news[2:]] == [*range(1, 31)]
    assert fleet.log("cloud").count("starts at") == 2


def test_a_pending_job_that_has_expired_gives_way_to_a_fresh_one(fleet, monkeypatch):
    devices, settings = Devices(fleet, 3, monkeypatch), TrainingTable(rounds=1, steps=1).signed()
    with monkeypatch.context() as long_ago:
        long_ago.setattr(lifetime, "START_S", -(10**6))  # so the job is signed expired
        long_ago.setattr("hushfleet_owner.training._follow", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(fleet.owner, replace(TINY, training=settings), print)
    assert (fleet.owner.path / "job").exists()
    assert devices.run(range(3), settings).rounds[0].devices == 3
    assert "job 2 starts at" in fleet.log("cloud")


def test_a_job_with_no_expiry_is_ended_by_the_cloud_and_replaced_by_the_owner(fleet, monkeypatch):
    devices, settings = Devices(fleet, 3, monkeypatch), TrainingTable(rounds=1, steps=1).signed()
    owner, job_config = fleet.owner, replace(TINY, training=settings)

    class FirstJob(Document, frozen=True):
        KIND = "job"

        version: int
        recipe: JobConfig  # the stored name

    signed = owner.sign(FirstJob(owner.ledger.take_version("train"), job_config))
    weights = export.initial_weights(job_config)
    fields = {"owner": owner.admin.owner, "authority": owner.admin.authority, "weights": weights}
    stored = formats.frame("checkpoint", 1, formats.encode({"signed_job": signed} | fields))
    fleet.stop("cloud")
    (owner.path / "job").write_bytes(stored)
    Store(fleet.data).coordination.save_checkpoint(1, stored, {})
    fleet.start_cloud()
    fleet.wait(lambda: "job 1 has ended" in fleet.log("cloud"), "the old job's end", 60)
    assert (
        "has expired" in Checkpoint.from_bytes(Store(fleet.data).coordination.checkpoint()).failure
    )
    assert devices.run(range(3), settings).rounds[0].devices == 3
    assert "job 1 starts at" not in fleet.log("cloud")
