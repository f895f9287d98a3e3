"""A device obeys a job for a bounded time, and computes each sum a bounded number of times."""

import contextlib
import shutil
import time

import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.pki import signing
from hushfleet.federation import lifetime, messages
from hushfleet.federation.local_dataset import LocalDataset
from hushfleet.federation.messages import CatchUp, StartSum
from hushfleet.job import MAGNITUDES, STATISTICS, Checkpoint, Declined, Fault, Job, extended
from hushfleet.ml.job_file import ModelTable, TrainingTable
from hushfleet.secagg.protocol import Cohort, Delivered, Signatures, Survivors
from hushfleet.support import files
from hushfleet.support.clock import Clock
from hushfleet_cloud import server_app
from hushfleet_cloud.training.secure_sum import SumFailed
from hushfleet_edge.training.ledger import MAX_COMPUTATIONS, TrainingLedger
from hushfleet_owner.folder import Owner
from simulation import Simulation
from support import JOB_CONFIG, ROOT, hushfleet, write_site

TINY = replace(
    JOB_CONFIG,
    model=ModelTable(filters=4, blocks=1).signed(),
    training=TrainingTable(rounds=2, steps=1).signed(),
)
NODES = 2, 3, 4
HOUR = 3600
RELEASED = ROOT / "tests/stored/0.1.0-fleet"


class SettableClock(Clock):
    """The real time, until it is set."""

    moment = None

    def now(self):
        return super().now() if self.moment is None else self.moment


class Cloud(Simulation):
    def new_job(self, **changes):
        first = super().new_job(TINY)
        signed = self.owner.sign(replace(self.job(first), **changes))
        return replace(first, signed_job=signed, heads=(extended(signed, first.history[0]),))


@pytest.fixture
def clock():
    return SettableClock()


@pytest.fixture
def cloud(tmp_path, clock):
    return Cloud(tmp_path, [write_site(tmp_path / "site", 0, 120)] * len(NODES), clock)


@pytest.fixture
def set_clock(clock):
    return lambda moment: setattr(clock, "moment", moment)


def test_a_device_refuses_an_expired_job_and_allows_for_its_clock(cloud, set_clock):
    start = cloud.new_job()
    expires = cloud.job(start).expires
    for moment, fault in ((time.time() - HOUR, None), (expires + 1200, None)):
        set_clock(moment)
        assert cloud.fault(start) == fault
    set_clock(expires + HOUR)
    assert cloud.fault(start) == Fault.EXPIRED


def test_the_expiry_fits_the_rounds_the_timeouts_and_the_route(clock, set_clock):
    def hours(on_superlink=False, **settings):
        job = Job(1, replace(JOB_CONFIG, training=TrainingTable(**settings).signed()))
        return lifetime.expiry(job, clock, on_superlink=on_superlink) / HOUR

    set_clock(0)
    assert 30 * 600 / HOUR < hours() < 24
    assert hours(rounds=1000, round_timeout_s=HOUR) > 3000
    assert hours(rounds=1, round_timeout_s=10) < 1.1
    assert hours(on_superlink=True, rounds=1, round_timeout_s=10) > 48


def test_a_sum_that_began_in_time_cannot_be_finished_later(cloud, set_clock):
    start = cloud.new_job()
    secure_sum = cloud.secure_sum(start)
    offers = secure_sum.start(cloud.catch_up(start, NODES), MAGNITUDES)
    set_clock(cloud.job(start).expires + HOUR)
    with pytest.raises(SumFailed, match="3 found the job expired"):
        secure_sum.total(offers, MAGNITUDES, {})


def test_a_job_needs_no_owner_until_it_expires(cloud, set_clock):
    start = cloud.new_job()
    set_clock(cloud.job(start).expires - 60)
    end = server_app.run(cloud, start, lambda _: None, cloud.clock)
    assert [report.devices for report in cloud.accept(end).rounds] == [3, 3]
    set_clock(cloud.job(start).expires + 60)
    assert "has expired" in server_app.run(cloud, start, lambda _: None, cloud.clock).failure


def test_a_device_that_dies_in_any_step_or_is_away_for_a_week_catches_up(tmp_path, clock):
    fleet = Simulation(tmp_path, [write_site(tmp_path / "site", 0, 120)] * 4, clock)
    steps = CatchUp, StartSum, Cohort, Delivered, Survivors, Signatures
    dies_at = dict(enumerate(steps, 1)) | {8: CatchUp, 9: CatchUp}  # by round
    saved, deliver = [], fleet.deliver

    def deliver_unless_dead(message):
        number = len(saved) + MAGNITUDES
        if number == 9:
            clock.moment = time.time() + 7 * 24 * HOUR
        dies = type(messages.request(message)) is dies_at.get(number)
        if dies and message.metadata.dst_node_id == 2:
            return fleet.contexts[2].state.clear()  # all that a restart loses
        return deliver(message)

    fleet.deliver = deliver_unless_dead
    slow = TrainingTable(rounds=10, steps=1, round_timeout_s=5 * HOUR).signed()
    model = fleet.train(replace(TINY, training=slow), saved.append)
    assert [report.devices for report in model.rounds] == [3, 3, 3, 3, 4, 4, 4, 3, 3, 4]


@pytest.mark.parametrize("newer", [{}, {"expires": 1}, {"devices": frozenset()}])
def test_a_device_that_has_only_seen_a_newer_job_refuses_older_ones(cloud, newer):
    old, new = cloud.new_job(), cloud.new_job(**newer)
    assert cloud.fault(old) is None
    cloud.fault(new)
    assert cloud.fault(old) == Fault.JOB_REFUSED
    with pytest.raises(hf.IntegrityError, match="older"):
        TrainingLedger(cloud.folder / "pi2.state").record(cloud.job(old), MAGNITUDES)


def test_a_device_computes_one_sum_only_so_often(cloud, monkeypatch):
    start, computed, votes = cloud.new_job(), [], LocalDataset.votes
    monkeypatch.setattr(LocalDataset, "votes", lambda data: computed.append(1) or votes(data))
    faults = []
    for _ in range(MAX_COMPUTATIONS + 2):
        cloud.contexts[2].state.clear()  # as a restart would
        faults.append(cloud.fault(start))
        # Turning to another sum does not reset the count.
        with contextlib.suppress(Declined):
            TrainingLedger(cloud.folder / "pi2.state").begin(cloud.job(start), STATISTICS)
    assert faults == [None] * MAX_COMPUTATIONS + [Fault.ASKED_TOO_OFTEN] * 2
    assert len(computed) == MAX_COMPUTATIONS >= 3 * lifetime.ATTEMPTS
    assert cloud.fault(cloud.new_job()) is None


def test_a_round_that_was_asked_for_too_often_is_lost_and_the_job_goes_on(cloud):
    start = cloud.new_job()
    for node in NODES:
        for _ in range(MAX_COMPUTATIONS):
            TrainingLedger(cloud.folder / f"pi{node}.state").begin(cloud.job(start), 1)
    end = server_app.run(cloud, start, lambda _: None)
    assert [report.devices for report in cloud.accept(end).rounds] == [0, 3]


def test_a_job_of_the_first_format_opens_and_counts_as_expired(cloud, tmp_path):
    for name in ("owner/job", "jobs/waiting.checkpoint"):
        stored = Checkpoint.load(RELEASED / name)
        assert "has expired" in server_app.run(cloud, stored, lambda _: None).failure
        job = signing.verify(Job, stored.signed_job, stored.owner)
        with pytest.raises(Declined, match="expired"):
            lifetime.check_on_device(job)

    ledger = TrainingLedger(shutil.copytree(RELEASED / "home-1.state", tmp_path / "stored.state"))
    with pytest.raises(hf.IntegrityError, match="older"):
        ledger.begin(Job(1, TINY), 1)
    ledger.begin(Job(job.version + 10, TINY), 1)


def test_an_expired_superlink_file_is_replaced_by_a_fresh_job(cloud, tmp_path):
    start, path = cloud.new_job(expires=0), tmp_path / "job.checkpoint"
    files.write(path, start.to_bytes())
    (tmp_path / "job.toml").write_text('[data]\nchannels = ["x"]\nlabel = "y"\nclasses = [0, 1]')
    done = hushfleet("train", "job.toml", "--superlink", path, cwd=tmp_path)
    assert "had expired" in done.stderr
    fresh = Owner.open(tmp_path / "owner").admin.from_owner(Job, Checkpoint.load(path).signed_job)
    assert fresh.version > cloud.job(start).version
    assert not lifetime.expired(fresh)
