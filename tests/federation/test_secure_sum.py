"""The protocol: its arithmetic, its dropouts, and what a device refuses."""

import msgspec
import numpy as np
import pytest
from flwr.app import Error, Message
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hushfleet.access.pki import signing
from hushfleet.federation import flower, messages, updates
from hushfleet.job import Declined, Fault, Job
from hushfleet.secagg import masking, padding, protocol
from hushfleet.secagg.participant import Participant
from hushfleet.secagg.protocol import Cohort, Delivered, Signatures, Survivors
from hushfleet.support.errors import IntegrityError
from hushfleet_cloud.training.secure_sum import SecureSum, SumFailed
from hushfleet_edge.training.ledger import TrainingLedger
from support import JOB_CONFIG

SIZE = 7  # the threshold is 5
KEY = bytes(range(32))


def participant(credentials, revoked=()):
    return Participant(
        credentials, revoked, invited=lambda _: True, before_contributing=lambda: None
    )


class Devices:
    """Device n adds n, and answers nothing from the step in `drops[n]` on."""

    def __init__(self, keys, drops=None, revoked=(), models=(b"model",) * SIZE):
        self.credentials, self.drops = keys[1], drops or {}
        self.parties = [participant(c, revoked) for c in self.credentials]
        self.sessions = [
            party.begin(
                self.arrays(n), shared_key=KEY, task=models[n], min_cohort=3, max_cohort=SIZE
            )
            for n, party in enumerate(self.parties)
        ]
        self.cohort, self.sent = Cohort(tuple(s.offer for s in self.sessions)), []

    @staticmethod
    def arrays(n):
        return {"words": np.full(4000, -(2**n)), "wide": np.array([n * 1e20, -n / 8])}

    def total(self):
        flower.act_as(1, 1)
        offers = dict(enumerate(self.cohort.offers, 2))
        [padded] = (
            SecureSum(self, self.credentials[0].authority, JOB_CONFIG).total(offers, 1, {}).sums
        )
        return padded

    def send_and_receive(self, sent, timeout):
        for message in sent:
            n, step = message.metadata.dst_node_id - 2, messages.request(message)
            if self.drops.get(n) is type(step):
                yield Message(Error(Fault.FAILED, ""), reply_to=message)
            else:
                self.sent.append(self.step(n, step))
                yield Message(messages.pack(self.sent[-1]), reply_to=message)

    def step(self, n, step):
        return self.parties[n].advance(self.sessions[n], step)

    def mask(self):
        dealt = [self.step(n, self.cohort).shares for n in range(SIZE)]
        for n in range(SIZE):
            self.step(n, Delivered({by: shares[n] for by, shares in enumerate(dealt)}))

    def sign(self, signers, places):
        return {n: self.step(n, Survivors(tuple(places))).signed_list for n in signers}


def opened(padded, key=KEY, task=b"model"):
    return padding.open_sum(padded, key, task=task, min_cohort=3)


def assert_is_noise(vector):
    bits = np.unpackbits(vector.words.view(np.uint8)).reshape(-1, 32)
    assert np.abs(bits.mean(0) - 0.5).max() < 0.06


STEPS = (Cohort, Delivered, Survivors, Signatures)


@pytest.mark.parametrize("first", STEPS)
@pytest.mark.parametrize("second", STEPS)
def test_the_sum_is_exact_wherever_devices_drop(keys, first, second):
    devices = Devices(keys, {1: first, 4: second})
    padded = devices.total()
    total = opened(padded)
    inside = [n for n in range(SIZE) if devices.drops.get(n) not in STEPS[:2]]
    assert list(padded.survivors) == inside
    assert set(total["words"]) == {-sum(2**n for n in inside)}
    assert total["wide"].tolist() == [sum(inside) * 1e20, -sum(inside) / 8]


@pytest.mark.parametrize("step", STEPS)
def test_two_thirds_are_not_enough(keys, step):
    with pytest.raises(SumFailed, match="4 devices took part, and the job needs 5") as failure:
        Devices(keys, dict.fromkeys(range(3), step)).total()
    assert failure.value.spent == (step is not Cohort)
    assert [protocol.threshold(n, 3) for n in (3, 4, 6, 50)] == [3, 3, 5, 34]


def test_one_upload_stays_noise_after_all_that_is_revealed(keys):
    devices = Devices(keys)
    devices.total()
    masked = next(m for m in devices.sent if isinstance(m, protocol.MaskedInput))
    revealed = next(m for m in devices.sent if isinstance(m, protocol.Unmasking))
    vector = masking.Vector(devices.sessions[0].advertised.layout)
    vector.add(masked.vector)
    vector.add_self_mask(revealed.self_seed, devices.cohort.digest(), -1)
    session = devices.sessions[0]
    names = [credentials.name for credentials in devices.credentials]
    pads = padding.Padding.of(
        KEY, task=b"model", layout=session.advertised.layout, cohort=session.cohort, names=names
    )
    with pytest.raises(IntegrityError):
        pads.unseal(vector, {0})  # even for a holder of the key
    assert_is_noise(vector)


def test_a_sum_is_noise_to_the_cloud_and_no_two_have_the_same_pad(keys):
    """The same devices add the same vectors for the same task, as if a round were run again."""
    first, second = Devices(keys).total(), Devices(keys).total()
    vector = masking.Vector.from_bytes(first.layout, first.vector)
    assert_is_noise(vector)
    vector.add(second.vector, -1)
    assert_is_noise(vector)


def test_any_change_to_a_sum_is_refused(keys):
    padded, other = Devices(keys, {6: Delivered}).total(), Devices(keys).total()
    words = np.frombuffer(padded.vector, "<u4")

    def plus(*changes):
        changed = words.copy()
        for index, amount in changes:
            changed[[index]] += np.uint32(amount)
        return replace(padded, vector=changed.tobytes())

    # The highest bit is where a tag modulo 2^32 would miss half of all changes.
    lies = [plus((index, 2**31)) for index in range(0, len(words), 100)]
    lies += [plus((index, 2**31), (index + 1, 2**31)) for index in range(20)]
    lies += [plus((index, 1)) for index in range(len(words) - 40, len(words))]
    lies += [
        replace(padded, vector=(2 * words).tobytes()),
        replace(padded, vector=bytes(words.nbytes), survivors=()),
        replace(padded, vector=other.vector, survivors=other.survivors),
        replace(padded, survivors=padded.survivors[1:]),
        replace(padded, survivors=(*padded.survivors, 0)),
        replace(padded, survivors=(*padded.survivors, 6)),
        replace(padded, cohort=other.cohort),
        replace(padded, names=padded.names[::-1]),
        replace(padded, layout=padded.layout[::-1]),
        replace(padded, layout=(("words", "int32", (2**60,)),)),
    ]
    for lie in lies:
        with pytest.raises(IntegrityError):
            opened(lie)
    for elsewhere in ({"key": bytes(32)}, {"task": b"another round"}):
        with pytest.raises(IntegrityError):
            opened(padded, **elsewhere)
    assert set(opened(padded)["words"]) == {-63}


def test_a_device_refuses_an_unsafe_cohort(keys):
    owner, credentials = keys

    def refused(why, change=lambda offers: offers, **options):
        devices = Devices(keys, **options)
        with pytest.raises(IntegrityError, match=why):
            devices.step(0, Cohort(change(devices.cohort.offers)))

    def offer_by(party):
        session = participant(party).begin(
            Devices.arrays(0), shared_key=KEY, task=b"model", min_cohort=3, max_cohort=7
        )
        return session.offer

    refused("has 2 devices", lambda offers: offers[:2])
    refused("leaves this device out", lambda offers: offers[1:])
    refused("twice", lambda offers: (*offers[:2], offer_by(credentials[1])))
    refused("not a device", lambda offers: (*offers[:2], offer_by(owner.admin)))
    refused("altered", lambda o: (*o[:2], replace(o[2], certificate=o[3].certificate)))
    refused("pi3 is revoked", revoked=[signing.public_half(credentials[3].key)])
    refused("another job, round or model", models=[b"crafted"] + [b"model"] * 6)


def test_a_device_signs_one_survivor_list_and_reveals_one_share_of_each_peer(keys):
    devices = Devices(keys)
    devices.mask()
    with pytest.raises(IntegrityError, match="4 devices survived"):
        devices.sign([6], [0, 1, 2, 6, 6])
    signed = devices.sign(range(5), range(5))
    peers = devices.sessions[0].peers
    shares = devices.step(0, Signatures(signed)).shares
    assert [shares[n] == peers[n].shares[:16] for n in range(SIZE)] == [True] * 5 + [False] * 2
    assert [shares[n] == peers[n].shares[16:] for n in range(SIZE)] == [False] * 5 + [True] * 2
    for n, step in ((0, Signatures(signed)), (1, Survivors(tuple(range(SIZE))))):
        with pytest.raises(IntegrityError, match="out of turn"):
            devices.step(n, step)


def test_devices_that_were_told_of_different_survivors_reveal_nothing(keys):
    devices = Devices(keys)
    devices.mask()
    some, others = devices.sign(range(4), range(SIZE)), devices.sign([4, 5, 6], range(1, SIZE))
    with pytest.raises(IntegrityError, match="lists differ"):
        devices.step(0, Signatures(some | others))
    with pytest.raises(IntegrityError, match="4 devices signed"):
        devices.step(1, Signatures(some))


@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_one_contribution_a_round_outlasts_a_restart_and_a_damaged_file(tmp_path, kept):
    TrainingLedger(tmp_path).record(Job(2, JOB_CONFIG), 3)
    path = tmp_path / "training-ledger"
    path.write_bytes(path.read_bytes()[: int(kept * len(path.read_bytes().rstrip(b"\0")))])
    for number in (0, 3):
        with pytest.raises(Declined):
            TrainingLedger(tmp_path).record(Job(2, JOB_CONFIG), number)
    with pytest.raises(IntegrityError, match="older"):
        TrainingLedger(tmp_path).record(Job(1, JOB_CONFIG), 4)
    TrainingLedger(tmp_path).record(Job(2, JOB_CONFIG), 4)


def test_the_steps_keep_their_names_on_the_wire():
    steps = {
        "catch up": messages.CatchUp(b""),
        "start": messages.StartSum(1),
        "cohort": Cohort(()),
        "delivered": Delivered({}),
        "survivors": Survivors(()),
        "signatures": Signatures({}),
    }
    for name, step in steps.items():
        assert msgspec.msgpack.decode(messages.body(messages.pack(step)))["step"] == name


def summed(each):
    encoded = [masking.encode(arrays, len(each)) for arrays in each]
    vector = masking.Vector(encoded[0][0])
    for _, data in encoded:
        vector.add(data)
    return vector.arrays()


@given(st.lists(st.lists(st.floats(-1e40, 1e40), min_size=3, max_size=3), min_size=1, max_size=5))
def test_statistics_in_any_unit_add_up(rows):
    total = summed([{"x": np.array(row)} for row in rows])["x"]
    assert (np.abs(total - np.sum(rows, 0)) <= 1e-14 * np.abs(rows).sum(0) + 1e-37).all()


@pytest.mark.parametrize("change", [[1e9, 0, 0], [-300, 400, 0], [1e-3, -2e-3, 0.5]])
def test_fifty_updates_beyond_the_range_are_clipped_by_norm_and_do_not_overflow(change):
    total = summed([updates.quantise(np.array(change, float), 1, 32, 50)] * 50)
    expected = np.array(change) * min(1, 32 / np.linalg.norm(change))
    np.testing.assert_allclose(updates.mean_change(total, 32), expected, atol=1e-6)


def test_a_sum_with_no_examples_or_of_noise_is_no_update():
    assert updates.mean_change(summed([updates.quantise(np.ones(9), 0, 32, 3)] * 3), 32) is None
    noise = np.random.default_rng(0).integers(-(2**31), 2**31, 1000)
    assert updates.mean_change({"update": noise, "weight": np.array([2**30])}, 32) is None
