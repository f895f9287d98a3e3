"""Real ClientApps and a real owner, and a mock cloud that sends them what it likes."""

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from flwr.app import ConfigRecord
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.data.schema import Scaling, Schema
from hushfleet.federation import flower, messages
from hushfleet.federation.job_state import JobState
from hushfleet.job import MAGNITUDES, STATISTICS, DatasetStatistics, Fault, StoredSum, extended
from hushfleet.ml.job_file import ModelTable, TrainingTable, job_config_for
from hushfleet.ml.weights import flatten, unflatten
from hushfleet.secagg import masking, padding, protocol
from hushfleet_cloud import server_app
from hushfleet_cloud.training import catch_up
from hushfleet_cloud.training.secure_sum import SumFailed
from simulation import Simulation

TABLE = Schema(("a",), "y", (0, 1), window=1)
JOB_CONFIG = job_config_for(
    TABLE,
    ModelTable(filters=8, blocks=1).signed(),
    TrainingTable(rounds=1, validation=0.3).signed(),
)
FOUR_ROUNDS = replace(JOB_CONFIG, training=replace(JOB_CONFIG.training, rounds=4))
NODES = 2, 3, 4, 5
ROUND_1 = 3  # its position in a history, after the start, the vote and the statistics


class Cloud(Simulation):
    """Only the device at node 5 has a reading above 50, or the label 1."""

    def __init__(self, folder):
        for node in NODES:
            rows = [f"{row / 200 + 100 * (node == 5)},{int(node == 5)}" for row in range(200)]
            (folder / f"{node}.csv").write_text("\n".join(["a,y", *rows]))
        super().__init__(folder, [folder / f"{node}.csv" for node in NODES])
        self.seen = []  # every message, in both directions

    def deliver(self, message):
        reply = super().deliver(message)
        self.seen += map(flower.to_bytes, (message, reply))
        return reply

    def run_job(self, job_config):
        return server_app.run(self, self.new_job(job_config), lambda _: None)

    def up_to_round_1(self, job_config=JOB_CONFIG):
        checkpoint = self.new_job(job_config)
        for number in (MAGNITUDES, STATISTICS):
            entry = StoredSum(self.sum(checkpoint, number, NODES)).to_bytes()
            checkpoint = with_history(checkpoint, [*checkpoint.history, entry])
        return checkpoint

    def sum(self, checkpoint, number, nodes):
        secure_sum = self.secure_sum(checkpoint)
        offers = secure_sum.start(self.catch_up(checkpoint, nodes), number)
        return secure_sum.total(offers, number, {}).sums

    def state(self, node):
        """What a device holds, as a thief would find it."""
        return msgspec.msgpack.decode(self.contexts[node].state["job-state"]["body"], type=JobState)

    def refuses_cohort(self, node, checkpoint, nodes):
        offers = self.secure_sum(checkpoint).start(self.catch_up(checkpoint, nodes), MAGNITUDES)
        assert len(offers) == len(nodes)
        return self.send(node, protocol.Cohort(tuple(offers.values()))).has_error()


def with_history(checkpoint, entries):
    heads = [checkpoint.signed_job]
    for entry in entries:
        heads.append(extended(heads[-1], entry))
    contributors = (len(NODES),) * (len(entries) - 1)
    return replace(
        checkpoint, history=tuple(entries), heads=tuple(heads[1:]), contributors=contributors
    )


def nudged(entry):
    """The entry with 1 added to the first word of its sum."""
    [padded] = StoredSum.from_bytes(entry).buckets
    words = np.frombuffer(padded.vector, "<u4").copy()
    words[:1] += 1
    return StoredSum((replace(padded, vector=words.tobytes()),)).to_bytes()


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A cloud, the end of an earlier job, and the end of a job of four rounds with its model."""
    cloud = Cloud(tmp_path_factory.mktemp("finished"))
    earlier, end = cloud.run_job(FOUR_ROUNDS), cloud.run_job(FOUR_ROUNDS)
    return cloud, earlier, end, cloud.accept(end)


def test_the_cloud_sees_no_sum_statistic_metric_or_weight(finished):
    cloud, _, end, model = finished
    assert cloud.catch_up(end, [2])
    key = cloud.state(2).key
    secrets = [key, msgspec.msgpack.encode(model.scaling.mean[0])]
    trained = safetensors.numpy.load(model.weights).values()
    secrets += [array.tobytes()[:32] for array in trained if array.size >= 8 and array.std()]
    everything = b"".join([*cloud.seen, end.to_bytes()])
    assert end.history[ROUND_1] in everything
    assert [secret for secret in secrets if secret in everything] == []

    # With every mask off, no word of any sum is what it should be.
    assert len(end.history) == 8
    for head, entry in zip(end.heads, end.history[1:], strict=False):
        [padded] = StoredSum.from_bytes(entry).buckets
        _, true = masking.encode(padding.open_sum(padded, key, task=head, min_cohort=3), 1)
        words = np.frombuffer(padded.vector, "<i4")
        assert (words == np.frombuffer(true, "<i4")).mean() < 0.01
        assert (np.abs(words.astype(np.int64)) > 2**28).mean() > 0.6


@pytest.mark.parametrize("position", [1, 2], ids=["the vote", "the statistics"])
def test_nobody_goes_on_from_altered_statistics(finished, position):
    cloud, _, end, _ = finished
    lie = with_history(end, [*end.history[:position], nudged(end.history[position])])
    assert cloud.catch_up(lie, NODES) == []
    with pytest.raises(hf.IntegrityError, match="failed its check"):
        cloud.accept(lie)


def test_an_altered_replayed_or_reordered_round_changes_no_weight(finished):
    cloud, earlier, end, _ = finished
    before, true = end.history[: ROUND_1 + 1], end.history[ROUND_1 + 1]

    def weights_after(*entries):
        assert cloud.catch_up(with_history(end, [*before, *entries]), [2])
        return cloud.state(2).weights

    lies = {
        "altered": nudged(true),
        "the round before": end.history[ROUND_1],
        "the round after": end.history[ROUND_1 + 2],
        "another job's": earlier.history[ROUND_1 + 1],
    }
    assert weights_after(true) != weights_after()
    for name, lie in lies.items():
        assert weights_after(lie) == weights_after(), name
        # The later sums were made from another history, so they do not open either.
        with pytest.raises(hf.IntegrityError, match="too many are lost"):
            cloud.accept(with_history(end, [*before, lie, *end.history[ROUND_1 + 2 :]]))
    twice = StoredSum(StoredSum.from_bytes(true).buckets * 2).to_bytes()
    assert cloud.catch_up(with_history(end, [*before, twice]), [2]) == []


def test_the_owner_takes_no_model_or_validation_on_the_clouds_word(finished):
    cloud, _, end, model = finished
    backdoored = replace(model, scaling=Scaling((7,), (1,)))
    assert cloud.accept(replace(end, unchecked_model=backdoored)) == model
    with pytest.raises(hf.CloudError, match="has not ended"):
        cloud.accept(replace(end, history=end.history[:-2], unchecked_model=backdoored))
    lost = [StoredSum(()).to_bytes()] * 5
    with pytest.raises(hf.IntegrityError, match="the cloud sent none"):
        cloud.accept(with_history(end, [*end.history[:ROUND_1], *lost]))

    forged = cloud.accept(with_history(end, [*end.history[:-1], nudged(end.history[-1])]))
    assert (forged.weights, forged.validation) == (model.weights, None)
    assert cloud.told[-1].startswith("Validation: the sum of 'pi2', 'pi3', 'pi4', 'pi5' failed")


def test_a_device_with_nothing_or_another_history_catches_up_in_parts(finished, monkeypatch):
    cloud, _, end, model = finished
    monkeypatch.setattr(catch_up, "BATCH_BYTES", 1)
    cloud.contexts[2].state.clear()
    assert cloud.catch_up(
        with_history(end, [*end.history[:ROUND_1], StoredSum(()).to_bytes()]), [3]
    )
    assert cloud.catch_up(with_history(end, end.history[: ROUND_1 + 1]), [4])
    assert sorted(cloud.catch_up(end, NODES)) == [*NODES]
    assert {cloud.state(node).weights for node in NODES} == {model.weights}


def test_a_round_cannot_be_summed_again_without_one_device(cloud):
    checkpoint = cloud.up_to_round_1()
    cloud.sum(checkpoint, 1, NODES)
    with pytest.raises(SumFailed, match="3 had already contributed"):
        cloud.sum(checkpoint, 1, NODES[:3])


def test_a_round_that_is_replayed_in_the_next_job_does_not_cancel(cloud):
    """If it did, a device could leave another out the second time, and have its update exactly."""
    sums = []
    for _ in range(2):
        checkpoint = cloud.up_to_round_1()
        [padded] = cloud.sum(checkpoint, 1, NODES[:3])
        key, head = cloud.state(2).key, checkpoint.heads[-1]
        sums.append(padding.open_sum(padded, key, task=head, min_cohort=3)["update"])
    assert np.linalg.norm(sums[0] - sums[1]) > 0.01 * np.linalg.norm(sums[0])


def test_a_device_takes_no_job_from_before_it_was_enrolled(cloud):
    """The old job may lack the differential privacy that the owner has used since."""
    old = cloud.new_job(JOB_CONFIG)
    cloud.enroll(cloud.folder / "5.csv")
    assert cloud.fault(old, node=6) == Fault.JOB_REFUSED
    assert cloud.fault(cloud.new_job(JOB_CONFIG), node=6) is None


def test_withholding_a_revocation_does_not_let_stolen_devices_into_a_cohort(cloud):
    stolen = tuple(cloud.owner.ledger.members[name].public_key for name in ("pi2", "pi3"))
    cloud.owner.ledger.record("revoke", "pi2, pi3", revoked=stolen)
    cloud.enroll(cloud.folder / "2.csv")
    first = cloud.new_job(JOB_CONFIG)
    assert sorted(cloud.catch_up(first, [2, 3, 4, 5, 6])) == [4, 5, 6]
    assert not cloud.refuses_cohort(5, first, [4, 5, 6])

    # Even a thief who has come by the job key is not taken for a peer.
    for node in (2, 3):
        cloud.contexts[node].state["job-state"] = cloud.contexts[4].state["job-state"]
    offers = cloud.secure_sum(first).start([2, 3, 5], MAGNITUDES)
    assert len(offers) == 3
    assert cloud.send(5, protocol.Cohort(tuple(offers.values()))).has_error()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("number", [1, 2])
def test_whether_a_device_answers_does_not_depend_on_its_readings(cloud, number):
    """With a device's key, the cloud can forge sums that lead to any model and statistics.

    Asking costs it nothing, so an error for readings above a bound would find them.
    """
    usual = DatasetStatistics(Scaling((0,), (1,)), (1, 1), 25)  # every device has the full weight

    def codes(first, statistics, gain=1):
        found = set()
        for node in cloud.catch_up(first, NODES):
            state = cloud.state(node)
            weights = unflatten(flatten(state.weights) * gain, state.weights)
            forged = replace(
                state, number=number, statistics=statistics, weights=weights, devices=4
            )
            record = ConfigRecord({"body": msgspec.msgpack.encode(forged)})
            cloud.contexts[node].state["job-state"] = record
            reply = cloud.send(node, messages.StartSum(number), messages.message_type(number, 1))
            found.add(reply.error.code if reply.has_error() else None)
        return found

    first = cloud.new_job(JOB_CONFIG)
    assert codes(first, replace(usual, class_weights=(1,))) == {Fault.JOB_REFUSED}
    assert codes(first, replace(usual, mean_examples=-9)) == {Fault.JOB_REFUSED}
    assert codes(first, replace(usual, class_weights=(1, np.inf))) == {None}
    assert codes(first, usual, gain=1e30) == {None}

    first = cloud.new_job(replace(JOB_CONFIG, data=replace(TABLE, classes=(), regression=True)))
    assert codes(first, DatasetStatistics(Scaling((0,), (1,), 0, 1e-300), (1,), 25)) == {None}
