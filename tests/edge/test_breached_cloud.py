"""The real agent and its trainer, against a mock cloud that holds the real cloud's certificate."""

import itertools
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tomli_w
from msgspec.structs import replace

from hushfleet import records
from hushfleet.access.abe import envelope, kem
from hushfleet.access.bundles import Address, CloudBundle, DeviceBundle
from hushfleet.access.member_config import Acknowledgement
from hushfleet.access.pki import signing, wrapping
from hushfleet.federation import flower, job_key
from hushfleet.federation.messages import CatchUp
from hushfleet.job import MAGNITUDES, STATISTICS, Fault, Start, StoredSum, extended
from hushfleet.ml import export
from hushfleet.release import Release
from hushfleet.rollout import Rollout
from hushfleet.secagg import protocol
from hushfleet.support.errors import Error
from hushfleet_cli.demo.machines import Machines
from hushfleet_owner import release_files
from hushfleet_owner.folder import Owner
from hushfleet_protos.devices_pb2 import KeyStored, Notice, Stored
from hushfleet_protos.devices_pb2_grpc import add_DevicesServicer_to_server
from hushfleet_protos.releases_pb2 import SignedRelease
from hushfleet_protos.releases_pb2_grpc import add_ReleasesServicer_to_server
from hushfleet_protos.training_pb2 import FlowerMessage
from hushfleet_protos.training_pb2_grpc import add_TrainingServicer_to_server
from simulation import Simulation
from support import JOB_CONFIG, SCHEMA, untrained_model, untrained_plan, weakened, write_site

PATIENCE_S = 150  # only a failure waits this long
# The agent is the first node. Two devices in this process make up a cohort with it.
AGENT, NAME, NODES = 2, "pi2", (2, 3, 4)


class Stream:
    """One open call of the agent's: what the test sends down it, and what comes up."""

    def __init__(self, context, replies=()):
        self.outgoing, self.replies = queue.SimpleQueue(), replies
        context.add_callback(self.close)

    def close(self):
        self.outgoing.put(None)

    def __iter__(self):
        return iter(self.outgoing.get, None)


class Services:
    """The calls that an agent makes. They check nothing, and answer what the test has set."""

    def __init__(self):
        self.attached, self.federated = [], []
        self.reports, self.records, self.key_notes, self.fetched = [], [], {}, []
        self.releases = {}

    def Attach(self, hello, context):
        self.attached.append(stream := Stream(context))
        yield from stream

    def Federate(self, replies, context):
        self.federated.append(stream := Stream(context, replies))
        yield from stream

    def CheckIn(self, report, context):
        self.reports.append(report)
        return Stored()

    def PutKey(self, parts, context):
        first, *_ = parts
        note = records.WrappedKeys.from_bytes(signing.Signed.from_bytes(first.note).payload)
        self.key_notes[note.key_id] = note
        return KeyStored()

    def Submit(self, record, context):
        metadata = records.RecordHeader.from_bytes(
            signing.Signed.from_bytes(record.header).payload
        ).metadata
        if metadata.key_id not in self.key_notes:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "put the key first")
        self.records.append(metadata)
        return Stored()

    def Fetch(self, query, context):
        self.fetched.append(query.version)
        return SignedRelease(release=self.releases[query.version])

    Publish = RollOut = Rescore = AssignModels = Train = Stop = None  # the owner's calls
    GetRollout = None  # a direct client's


class BreachedCloud(Simulation):
    """An owner, a stranger with another fleet, and a cloud that sends what either has signed."""

    def __init__(self, folder, machines):
        super().__init__(folder, sites=[])
        self.machines, self.services = machines, Services()
        self.server = grpc.server(ThreadPoolExecutor(16))
        address = self._listen()
        self.owner.ledger.record("renew", "no members", cloud=address)
        self.stranger = Owner.create(folder / "stranger", address, folder / "stranger.bundle")
        for node in NODES:
            self.enroll(write_site(folder / f"site{node}", node, rows=200))
        self.enrolled = DeviceBundle.load(folder / f"{NAME}.bundle")
        settings = {
            "bundle": f"{NAME}.bundle",
            "source": {"follow": "sensor.csv"},
            "uplink": {"report_every": 0.2, "latents": False},
            "training": {"data": f"site{AGENT}"},
        }
        (folder / f"{NAME}.toml").write_text(tomli_w.dumps(settings))
        (folder / "sensor.csv").write_text("x,y,z\n" + "0,0,0\n" * SCHEMA.hop)

    def _listen(self):
        own = CloudBundle.load(self.folder / "cloud.bundle").credentials
        tls = grpc.ssl_server_credentials([(own.key, own.certificate)], own.authority, True)
        add_DevicesServicer_to_server(self.services, self.server)
        add_ReleasesServicer_to_server(self.services, self.server)
        add_TrainingServicer_to_server(self.services, self.server)
        port = self.server.add_secure_port("127.0.0.1:0", tls)
        self.server.start()
        return Address("127.0.0.1", port)

    def until(self, done, what):
        self.machines.wait(done, what, PATIENCE_S)

    def start_agent(self):
        self.services.attached.clear()
        self.services.federated.clear()
        self.machines.start(NAME, "edge", "run", self.folder / f"{NAME}.toml")
        self.until(lambda: self.services.attached, "the agent")

    def restart_agent(self):
        self.machines.stop(NAME)
        self.start_agent()

    @property
    def log(self):
        return (self.folder / f"{NAME}.log").read_text()

    def tell(self, **notice):
        """Send a notice and hang up. The agent calls again only once it has dealt with it."""
        stream = self.services.attached[-1]
        stream.outgoing.put(Notice(**notice))
        stream.close()
        self.until(lambda: self.services.attached[-1] is not stream, "the agent to call again")

    def next_record(self):
        """Return the metadata of a record that is sealed from now on."""
        after = time.time() + 61  # a live record's span ends a minute after its beat
        sent = self.services.records
        self.until(lambda: any(record.end > after for record in sent), "a record")
        return max(sent, key=lambda record: record.end)

    def publish(self, version, signer=None, plan=None):
        model = untrained_model()
        stage = export.device_stage(export.network_from(model.job_config, model.weights))
        release = Release.of(version, model, stage, plan or untrained_plan())
        owner = signer or self.owner
        # Sealing would refuse a weak plan, so that one goes as it is.
        signed = owner.sign(release) if plan else release_files.sealed(owner, release)
        self.services.releases[version] = signed

    def roll_out(self, version, release):
        """Send a true rollout, wait until the agent runs its release, and return it as signed."""
        signed = self.owner.sign(Rollout(version, release))
        self.tell(rollout=signed)
        reports = self.services.reports
        self.until(lambda: reports and reports[-1].release == release, f"release {release}")
        return signed

    def new_generation(self):
        """Start one, as a revocation does, and return the agent's device policy for it."""
        self.owner.ledger.record("revoke", "a reader", generation=kem.Authority.create())
        return self.owner.config_for(self.owner.ledger.members[NAME])

    def generations_that_open_the_next_record(self):
        metadata, opening = self.next_record(), []
        for number, authority in enumerate(self.owner.ledger.generations, 1):
            key = authority.issue(["role:reader"])
            try:
                envelope.unseal_any(self.services.key_notes[metadata.key_id].answers, [key])
            except Error:
                continue
            opening.append(number)
        return opening

    def acknowledged_generations(self):
        signer = self.enrolled.credentials.identity.public_key
        signed = (report.acknowledgement for report in self.services.reports)
        return [signing.verify(Acknowledgement, each, signer).generation for each in signed]

    def start_trainer(self):
        self.services.attached[-1].outgoing.put(Notice(job=1))
        self.until(lambda: self.services.federated, "the trainer")

    def deliver(self, message):
        if message.metadata.dst_node_id != AGENT:
            return super().deliver(message)
        stream = self.services.federated[-1]
        stream.outgoing.put(FlowerMessage(message=flower.to_bytes(message)))
        return flower.from_bytes(next(stream.replies).message)

    def sum_votes(self, first):
        """Take a job's first sum, and return the number of devices in it."""
        secure_sum = self.secure_sum(first)
        offers = secure_sum.start(self.catch_up(first, NODES), MAGNITUDES)
        return secure_sum.total(offers, MAGNITUDES, {}).devices


@pytest.fixture
def cloud(tmp_path):
    with Machines(tmp_path) as machines:
        breached = BreachedCloud(tmp_path, machines)
        try:
            breached.start_agent()
            yield breached
        finally:
            breached.server.stop(0)


def altered(signed, document):
    """The owner's signature, around other contents."""
    return replace(signing.Signed.from_bytes(signed), payload=document.to_bytes()).to_bytes()


def fault(reply):
    return reply.error.code if reply.has_error() else None


def test_the_agent_refuses_stale_and_forged_device_policies(cloud):
    cloud.publish(1)
    cloud.roll_out(1, release=1)
    assert cloud.generations_that_open_the_next_record() == [1]
    stale, current = cloud.new_generation(), cloud.new_generation()
    cloud.tell(charter=current)

    # The forgeries would go back to the first generation, or to another device's terms.
    first = replace(cloud.enrolled.device_policy, version=10**6)
    cloud.new_generation()
    lies = {
        "stale": stale,
        "a stranger's": cloud.stranger.sign(first),
        "altered": altered(current, first),
        "another device's": cloud.owner.config_for(cloud.owner.ledger.members["pi3"]),
    }
    cloud.tell(charter=stale)
    assert cloud.generations_that_open_the_next_record() == [3]
    for name, lie in lies.items():
        cloud.restart_agent()
        cloud.tell(charter=lie)
        cloud.tell()
        assert cloud.generations_that_open_the_next_record() == [3], name

    cloud.tell(charter=cloud.new_generation())
    assert cloud.generations_that_open_the_next_record() == [5]
    cloud.until(lambda: cloud.acknowledged_generations()[-1] == 5, "the acknowledgement")
    assert [number for number, _ in itertools.groupby(cloud.acknowledged_generations())] == [
        1,
        3,
        5,
    ]


def test_the_agent_refuses_stale_and_forged_rollouts(cloud):
    cloud.publish(1)
    cloud.publish(2)
    stale, current = cloud.owner.sign(Rollout(1, release=1)), cloud.roll_out(2, release=2)
    back = Rollout(10**6, release=1)
    lies = {
        "stale": stale,
        "a stranger's": cloud.stranger.sign(back),
        "altered": altered(current, back),
        "unsigned": back.to_bytes(),
    }
    cloud.tell(rollout=stale)
    for name, lie in lies.items():
        cloud.restart_agent()
        cloud.tell(rollout=lie)
        assert cloud.services.fetched == [2], name
    assert cloud.next_record().release == 2

    cloud.roll_out(3, release=1)
    assert cloud.next_record().release == 1


def test_a_lost_rollout_does_not_open_the_way_to_an_older_one(cloud):
    cloud.publish(1)
    cloud.publish(2)
    cloud.roll_out(2, release=2)
    cloud.machines.stop(NAME)
    copies = list(cloud.folder.glob(f"{NAME}.state/rollout*"))
    assert len(copies) == 2
    for path in copies:
        path.write_bytes(b"damaged")
    cloud.start_agent()
    cloud.tell(rollout=cloud.owner.sign(Rollout(1, release=1)))
    assert cloud.services.fetched == [2]
    assert cloud.next_record().release == 2


def test_the_agent_refuses_stale_forged_and_weak_releases(cloud):
    services = cloud.services
    cloud.publish(1)
    cloud.publish(2)
    cloud.roll_out(1, release=2)
    cloud.publish(3, signer=cloud.stranger)
    strangers = services.releases[3]
    cloud.publish(3, plan=weakened(untrained_plan()))
    weak_one = services.releases[3]
    cloud.publish(3)
    true = services.releases[3]
    third = cloud.owner.admin.from_owner(Release, true)

    lies = [
        (services.releases[1], "sent release 1 in place of 3"),
        (strangers, "not signed by whom it should be"),
        (altered(true, replace(third, anomaly_threshold=1e9)), "is altered"),
        (weak_one, "weaker than 128-bit"),
    ]
    for lie, cause in lies:
        services.releases[3], refusals = lie, cloud.log.count(cause)
        cloud.tell(rollout=cloud.owner.sign(Rollout(2, release=3)))
        assert cloud.log.count(cause) > refusals
        assert cloud.next_record().release == 2
        cloud.restart_agent()

    services.releases[3] = true
    cloud.roll_out(2, release=3)
    assert cloud.next_record().release == 3


def test_the_trainer_refuses_stale_and_forged_jobs(cloud):
    stale, first = cloud.new_job(JOB_CONFIG).signed_job, cloud.new_job(JOB_CONFIG)
    current = first.signed_job
    cloud.start_trainer()
    assert cloud.sum_votes(first) == len(NODES)

    job = cloud.job(first)
    newer, expired = replace(job, version=10**6), cloud.owner.sign(replace(job, expires=1))
    lies = {
        "stale": stale,
        "a stranger's": cloud.stranger.sign(newer),
        "altered": altered(current, newer),
        "unsigned": newer.to_bytes(),
    }
    for restarted in (False, True):
        if restarted:
            cloud.restart_agent()
            cloud.start_trainer()
        for name, lie in lies.items():
            assert fault(cloud.send(AGENT, CatchUp(lie))) not in (None, Fault.FAILED), name
        assert fault(cloud.send(AGENT, CatchUp(expired))) == Fault.EXPIRED
        assert cloud.fault(first) == Fault.ALREADY_CONTRIBUTED
    assert cloud.sum_votes(cloud.new_job(JOB_CONFIG)) == len(NODES)


def test_the_trainer_takes_no_key_start_or_history_of_the_clouds_making(cloud):
    first = cloud.new_job(JOB_CONFIG)
    job, agent = cloud.job(first), cloud.enrolled.credentials.identity.public_key
    true_key = first.wrapped_keys[wrapping.recipient_id(agent)]
    _, own_start, own_keys = job_key.seal(
        job, Start(untrained_model().weights), job_key.draw(), [agent]
    )
    [own_key] = own_keys.values()
    cloud.start_trainer()
    for key, start in ((own_key, own_start), (own_key, first.history[0]), (true_key, own_start)):
        refusal = cloud.send(AGENT, CatchUp(first.signed_job, key, (start,)))
        assert fault(refusal) == Fault.JOB_REFUSED

    # The same true sum, in two entries that differ, makes two histories.
    secure_sum = cloud.secure_sum(first)
    voters = secure_sum.start(cloud.catch_up(first, NODES), MAGNITUDES)
    votes = secure_sum.total(voters, MAGNITUDES, {}).sums

    def fault_in_a_cohort(agents_entry):
        offers = []
        for node in NODES:
            entry = (agents_entry if node == AGENT else StoredSum(votes)).to_bytes()
            heads = first.heads[0], extended(first.heads[0], entry)
            cloud.catch_up(replace(first, heads=heads, history=(*first.history, entry)), [node])
            offers += secure_sum.start([node], STATISTICS).values()
        assert len(offers) == len(NODES)
        return fault(cloud.send(AGENT, protocol.Cohort(tuple(offers))))

    assert fault_in_a_cohort(StoredSum(votes, seconds=1)) == Fault.JOB_REFUSED
    assert "another job, round or model" in cloud.log
    assert fault_in_a_cohort(StoredSum(votes)) is None
