"""The owner's ledger keeps the privacy account, whatever becomes of a device's card."""

import shutil

import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.data.schema import Schema
from hushfleet.job import Fault
from hushfleet.ml.config import JobConfig
from hushfleet.ml.job_file import ModelTable, PrivacyTable, TrainingTable
from hushfleet_owner import members
from hushfleet_owner.folder import Owner
from simulation import Simulation
from support import hushfleet

TABLE = Schema(("a",), "y", (0, 1), window=1, ranges={"a": (0, 1)})
PRIVATE = JobConfig(
    TABLE,
    ModelTable(filters=4, blocks=1).signed(),
    TrainingTable(rounds=2, steps=1).signed(),
    PrivacyTable(4, steps=1).signed(),
)
PLAIN = replace(PRIVATE, privacy=PrivacyTable().signed())


@pytest.fixture
def fleet(tmp_path):
    site = tmp_path / "site.csv"
    site.write_text("\n".join(["a,y", *(f"{row / 40},{row % 2}" for row in range(40))]))
    return Simulation(tmp_path, [site] * 3)


def test_a_wiped_or_replaced_card_gets_no_new_budget_and_a_new_device_does(fleet):
    fleet.train(PRIVATE)
    for state in fleet.folder.glob("*.state"):
        shutil.rmtree(state)
    old = fleet.owner.ledger.members["pi3"]
    (bundle := fleet.folder / "pi3.bundle").unlink()
    replacement = members.NewDevice(old.name, old.access, bundle)
    members.enroll_all(fleet.owner, [replacement], revoking=old.public_key)
    fleet.enroll(fleet.folder / "site.csv")
    fleet.owner = Owner.open(fleet.owner.path)

    second = fleet.new_job(PRIVATE)
    assert [fleet.fault(second, node) for node in (2, 3, 4, 5)] == [Fault.BUDGET_SPENT] * 3 + [None]


def test_a_job_that_fails_before_its_first_round_costs_nothing(fleet):
    with pytest.raises(hf.CloudError, match="column 'why'"):
        fleet.train(replace(PRIVATE, data=replace(TABLE, label="why")))
    assert fleet.fault(fleet.new_job(PLAIN)) is None
    assert fleet.fault(fleet.new_job(PRIVATE)) is None
    # The owner never saw that one end, so it counts in full.
    assert fleet.fault(fleet.new_job(PRIVATE)) == Fault.BUDGET_SPENT


def test_a_plain_job_after_a_private_one_must_give_up_the_bound(fleet):
    fleet.new_job(PRIVATE)
    with pytest.raises(hf.InputError, match="job 1 was private"):
        fleet.new_job(PLAIN)
    (fleet.folder / "job.toml").write_text(
        '[data]\nchannels = ["a"]\nlabel = "y"\nclasses = [0, 1]'
    )
    hushfleet("train", "job.toml", "--superlink", "file", "--give-up-privacy", cwd=fleet.folder)
    assert "give up privacy in job 2" in [
        e.what for e in hf.Fleet(fleet.owner.path).audit(offline=True)
    ]

    fleet.owner.ledger.catch_up()
    fleet.new_job(PLAIN)  # there is no bound left to give up
    fleet.new_job(PRIVATE)
    with pytest.raises(hf.InputError, match="job 4 was private"):
        fleet.new_job(PLAIN)
