"""A member that advertises a peer's X25519 key as its own learns nothing, even with the cloud.

A member has the job key, so it can remove the pads. Each recovery also runs on keys that do not
name both parties, to show that it is a real one.
"""

import contextlib

import numpy as np
import pytest
from msgspec.structs import replace

from hushfleet.access.pki import signing
from hushfleet.secagg import masking
from hushfleet.secagg.padding import Padding
from hushfleet.secagg.participant import Participant
from hushfleet.secagg.protocol import Cohort, Delivered, Signatures, Survivors
from hushfleet.support.errors import IntegrityError

COPIER, VICTIM = 0, 1
KEY = bytes(32)


class Members:
    """Real participants. The copier signs an advert that holds one key of another member."""

    def __init__(self, credentials, key, of, top_bit):
        self.size = len(credentials)
        self.updates = np.random.default_rng(0).integers(-1000, 1000, (self.size, 50))
        self.parties = [Participant(c, (), lambda _: True, lambda: None) for c in credentials]
        self.sessions = [
            party.begin(
                {"update": update},
                shared_key=KEY,
                task=b"model",
                min_cohort=3,
                max_cohort=self.size,
            )
            for party, update in zip(self.parties, self.updates, strict=True)
        ]
        copied = bytearray(getattr(self.sessions[of].advertised, key))
        copied[-1] ^= 0x80 * top_bit  # X25519 ignores this bit
        own = self.sessions[COPIER]
        own.advertised = replace(own.advertised, **{key: bytes(copied)})
        signed = signing.sign(own.advertised, credentials[COPIER].key)
        own.offer = replace(own.offer, signed_keys=signed)
        self.cohort = Cohort(tuple(session.offer for session in self.sessions))
        self.dealt = [self.step(n, self.cohort).shares for n in range(self.size)]

    def step(self, n, step):
        return self.parties[n].advance(self.sessions[n], step)

    def finish(self, survivors, source=lambda dealer: dealer):
        """Return the victim's upload less its self mask, and what each survivor revealed."""
        masked = {}
        for n in survivors:
            shares = {dealer: self.dealt[source(dealer)][n] for dealer in range(self.size)}
            masked[n] = self.step(n, Delivered(shares)).vector
        signed = {n: self.step(n, Survivors(tuple(survivors))).signed_list for n in survivors}
        revealed = {n: self.step(n, Signatures(signed)) for n in survivors}
        vector = masking.Vector(self.sessions[VICTIM].advertised.layout)
        vector.add(masked[VICTIM])
        vector.add_self_mask(revealed[VICTIM].self_seed, self.cohort.digest(), -1)
        return vector, revealed

    def matches(self, vector):
        """How many values of the victim's update this vector shows."""
        names = [party.credentials.name for party in self.parties]
        layout = self.sessions[VICTIM].advertised.layout
        pads = Padding.of(
            KEY, task=b"model", layout=layout, cohort=self.cohort.digest(), names=names
        )
        with contextlib.suppress(IntegrityError):
            pads.unseal(vector, {VICTIM})
        return int((vector.arrays()["update"] == self.updates[VICTIM]).sum())


@contextlib.contextmanager
def unbound_keys():
    """A share's key names only its recipient, and a pair's mask names nobody."""

    def share_key(seed, peer_key, cohort, *, dealer, recipient):
        return masking._agree(seed, peer_key, b"share %d" % recipient + cohort)

    def pair_key(seed, peer_key, cohort, *, place, peer):
        return masking._agree(seed, peer_key, b"pair mask" + cohort)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masking, "share_key", share_key)
        patch.setattr(masking, "pair_key", pair_key)
        yield


def recover_by_channel_key(credentials, top_bit):
    """The victim's shares pass for the copier's, who drops out, so both seeds are revealed."""
    members = Members(credentials, "channel_key", of=VICTIM, top_bit=top_bit)
    vector, revealed = members.finish(
        range(1, members.size), source=lambda dealer: VICTIM if dealer == COPIER else dealer
    )
    shares = {n: reply.shares[COPIER] for n, reply in revealed.items()}
    seed = masking.combine(shares, members.sessions[VICTIM].needed)
    masks = masking.Vector(members.sessions[VICTIM].advertised.layout)
    for peer, session in enumerate(members.sessions):
        if peer != VICTIM:
            key, cohort = session.advertised.mask_key, members.cohort.digest()
            masks.add_pair_mask(seed, key, cohort, place=VICTIM, peer=peer)
    vector.add(masks.to_bytes(), -1)
    return members.matches(vector)


def recover_by_mask_key(credentials, top_bit):
    """The victim stands between two holders of one key, so its two pair masks cancel."""
    members = Members(credentials, "mask_key", of=2, top_bit=top_bit)
    return members.matches(members.finish(range(3))[0])


@pytest.mark.parametrize("top_bit", [False, True])
@pytest.mark.parametrize("size", [4, 7])
def test_a_copied_channel_key_does_not_give_up_an_update(keys, size, top_bit):
    with unbound_keys():
        assert recover_by_channel_key(keys[1][:size], top_bit) == 50
    with pytest.raises(IntegrityError, match="shares were altered"):
        recover_by_channel_key(keys[1][:size], top_bit)


@pytest.mark.parametrize("top_bit", [False, True])
def test_a_copied_mask_key_does_not_give_up_an_update(keys, top_bit):
    with unbound_keys():
        assert recover_by_mask_key(keys[1][:3], top_bit) == 50
    assert recover_by_mask_key(keys[1][:3], top_bit) == 0
