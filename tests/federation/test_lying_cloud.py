"""Real ClientApps, and a mock cloud that sends them what it likes."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message
from msgspec.structs import replace

from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import messages, updates
from hushfleet.federation.task import Task
from hushfleet.job import Checkpoint, DatasetStatistics, Fault
from hushfleet.ml.job_file import ModelTable, TrainingTable, job_config_for
from hushfleet.secagg import protocol
from hushfleet_cloud.training.secure_sum import SecureSum, SumFailed
from hushfleet_owner import training
from simulation import Simulation

TABLE = Schema(("a",), "y", (0, 1), window=1)
JOB_CONFIG = job_config_for(
    TABLE,
    ModelTable(filters=8, blocks=1).signed(),
    TrainingTable(rounds=1, validation=0.3).signed(),
)
DATASET_STATISTICS = DatasetStatistics(
    Scaling((0,), (1,)), (1, 1), 25
)  # every device has the full weight
NODES = 2, 3, 4, 5


class Cloud(Simulation):
    """Only the device at node 5 has a reading above 50, or the label 1."""

    def __init__(self, folder):
        for node in NODES:
            rows = [f"{row / 200 + 100 * (node == 5)},{int(node == 5)}" for row in range(200)]
            (folder / f"{node}.csv").write_text("\n".join(["a,y", *rows]))
        super().__init__(folder, [folder / f"{node}.csv" for node in NODES])

    def new_job(self, job_config=JOB_CONFIG):
        (path := self.folder / "job").unlink(missing_ok=True)
        training.hand_over(self.owner, job_config, path)
        self.job = Checkpoint.load(path)
        return updates.flatten(self.job.weights)

    def ask(self, node, weights, statistics=DATASET_STATISTICS, number=1):
        content = messages.pack(Task(self.job.signed_job, number, len(NODES), statistics))
        content["arrays"] = ArrayRecord({"weights": Array(weights)})
        kind = "train" if number == 1 else "evaluate"
        return self.send_and_receive([Message(content, node, kind)])[0]

    def codes(self, *task, **options):
        replies = [self.ask(node, *task, **options) for node in NODES]
        return {reply.error.code if reply.has_error() else None for reply in replies}

    def total(self, replies):
        return SecureSum(self, self.owner.admin.authority, 3, 1).total(replies).arrays

    def refuses_cohort(self, node, replies):
        offers = tuple(messages.unpack(reply.content, protocol.Offer) for reply in replies)
        cohort = Message(messages.pack(protocol.Cohort(offers)), node, "train")
        return self.send_and_receive([cohort])[0].has_error()


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


@pytest.mark.parametrize("other", [">f4", "<i4"])
def test_the_same_bytes_in_another_type_are_not_the_same_model(cloud, other):
    """The others' updates to a nonsense model would be known, and could be taken from the sum."""
    weights = cloud.new_job()
    assert cloud.codes(weights.view(other)) == {Fault.JOB_REFUSED}
    assert cloud.codes(weights) == {None}


def test_a_round_cannot_be_summed_again_without_one_device(cloud):
    weights = cloud.new_job()
    cloud.total([cloud.ask(node, weights) for node in NODES])
    with pytest.raises(SumFailed, match="3 had already contributed"):
        cloud.total([cloud.ask(node, weights) for node in NODES[:3]])


def test_a_round_that_is_replayed_in_the_next_job_does_not_cancel(cloud):
    """If it did, leaving one device out the second time would give that one's update exactly."""
    sums = []
    for _ in range(2):
        weights = cloud.new_job()
        sums.append(cloud.total([cloud.ask(node, weights) for node in NODES[:3]])["update"])
    assert np.linalg.norm(sums[0] - sums[1]) > 0.01 * np.linalg.norm(sums[0])


def test_a_device_takes_no_job_from_before_it_was_enrolled(cloud):
    """The old job may lack the differential privacy that the owner has used since."""
    weights = cloud.new_job()
    cloud.enroll(cloud.folder / "5.csv")
    assert cloud.ask(6, weights).error.code == Fault.JOB_REFUSED
    assert cloud.ask(6, cloud.new_job()).has_content()


def test_withholding_a_revocation_does_not_let_stolen_devices_into_a_cohort(cloud, monkeypatch):
    stolen = tuple(cloud.owner.ledger.members[name].public_key for name in ("pi2", "pi3"))
    cloud.owner.ledger.record("revoke", "pi2, pi3", revoked=stolen)
    cloud.enroll(cloud.folder / "2.csv")
    weights = cloud.new_job()
    with monkeypatch.context() as thief:
        thief.setattr("hushfleet.job.Job.invites", lambda *_: True, raising=False)
        replies = [cloud.ask(node, weights) for node in (2, 3, 5)]
    assert cloud.refuses_cohort(5, replies)
    assert not cloud.refuses_cohort(5, [cloud.ask(node, weights) for node in (4, 5, 6)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("number", [1, 2])
def test_whether_a_device_answers_does_not_depend_on_its_readings(cloud, number):
    """Asking costs the cloud nothing, so an error for readings above a bound would find them."""
    weights = cloud.new_job()
    assert cloud.codes(weights, replace(DATASET_STATISTICS, class_weights=(1,)), number) == {
        Fault.JOB_REFUSED
    }
    assert cloud.codes(weights, replace(DATASET_STATISTICS, mean_examples=-9), number) == {
        Fault.JOB_REFUSED
    }
    assert cloud.codes(weights, replace(DATASET_STATISTICS, class_weights=(1, np.inf)), number) == {
        None
    }
    assert cloud.codes(weights * 1e30, DATASET_STATISTICS, number) == {None}

    weights = cloud.new_job(replace(JOB_CONFIG, data=replace(TABLE, classes=(), regression=True)))
    tiny_unit = DatasetStatistics(Scaling((0,), (1,), 0, 1e-300), (1,), 25)
    assert cloud.codes(weights, tiny_unit, number) == {None}
