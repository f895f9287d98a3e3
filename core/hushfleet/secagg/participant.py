"""A device's side of a secure sum. It takes nothing on the cloud's word."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from hushfleet.access.bundles import Credentials
from hushfleet.access.pki import signing
from hushfleet.job import Job, digest
from hushfleet.secagg import masking, protocol
from hushfleet.secagg.masking import SEED_BYTES
from hushfleet.secagg.protocol import AdvertiseKeys, Offer
from hushfleet.support.errors import IntegrityError

_NONCE = bytes(12)  # each key seals one message


class Peer(msgspec.Struct):
    signing_key: bytes
    mask_key: bytes
    incoming_key: bytes
    shares: bytes = b""  # of its self seed, then of its mask seed


class Session(msgspec.Struct):
    """What a device remembers between the steps of one sum. It never leaves the device."""

    job: Job
    number: int
    devices: int
    offer: Offer
    advertised: AdvertiseKeys
    vector: bytes
    channel_seed: bytes
    mask_seed: bytes
    self_seed: bytes
    expected: protocol.Tag | None = protocol.Tag.COHORT  # None once the sum is over
    deadline: float = 0  # in Unix seconds, for the steps that remain
    cohort: bytes = b""
    place: int = 0
    needed: int = 0
    peers: dict[int, Peer] = {}  # itself included
    survivors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Participant:
    credentials: Credentials
    revoked: Collection[bytes]
    record: Callable[[Job, int], None]  # notes a contribution durably, and refuses a second

    def begin(self, job: Job, task: protocol.Task, sent: bytes, arrays: masking.Arrays) -> Session:
        """`sent` is a digest of all that the arrays were computed from."""
        layout, vector = masking.encode(arrays, task.devices)
        channel, mask, own = (secrets.token_bytes(SEED_BYTES) for _ in range(3))
        keys = masking.public_key(channel), masking.public_key(mask)
        advertised = AdvertiseKeys(sent, layout, *keys, digest(own))
        offer = Offer(self.credentials.certificate, signing.sign(advertised, self.credentials.key))
        return Session(
            job, task.number, task.devices, offer, advertised, vector, channel, mask, own
        )

    def advance(self, session: Session, step: protocol.Step) -> msgspec.Struct:
        """Each step is taken once, in order, and a refusal ends the session."""
        expected, session.expected = session.expected, None
        match step:
            case protocol.Cohort() if expected is protocol.Tag.COHORT:
                return self._deal(session, step)
            case protocol.Delivered() if expected is protocol.Tag.DELIVERED:
                return self._mask(session, step)
            case protocol.Survivors() if expected is protocol.Tag.SURVIVORS:
                return self._sign(session, step)
            case protocol.Signatures() if expected is protocol.Tag.SIGNATURES:
                return self._reveal(session, step)
        raise IntegrityError("a step of the secure sum came out of turn")

    def _deal(self, session: Session, cohort: protocol.Cohort) -> protocol.ShareKeys:
        size, minimum = len(cohort.offers), session.job.job_config.training.min_devices
        _require(minimum <= size <= session.devices, f"the cohort has {size} devices")
        _require(session.offer in cohort.offers, "the cohort leaves this device out")
        opened = [offer.open(self.credentials.authority) for offer in cohort.offers]
        _require(len({peer.name for peer, _ in opened}) == size, "a device is in the cohort twice")
        for peer, advertised in opened:
            _require(peer.public_key not in self.revoked, f"{peer.name} is revoked")
            _require(session.job.invites(peer.public_key), f"{peer.name} is not in the job")
            same = (advertised.task, advertised.layout) == (
                session.advertised.task,
                session.advertised.layout,
            )
            _require(same, f"{peer.name} was sent another job, round or model")

        session.cohort, session.place = cohort.digest(), cohort.offers.index(session.offer)
        session.needed = protocol.threshold(size, minimum)
        selves = masking.split(session.self_seed, session.needed, size)
        masks = masking.split(session.mask_seed, session.needed, size)
        sealed = {}
        for place, (peer, advertised) in enumerate(opened):
            channel = session.channel_seed, advertised.channel_key, session.cohort
            outgoing = masking.share_key(*channel, dealer=session.place, recipient=place)
            incoming = masking.share_key(*channel, dealer=place, recipient=session.place)
            session.peers[place] = Peer(peer.public_key, advertised.mask_key, incoming)
            shares = selves[place] + masks[place]
            sealed[place] = ChaCha20Poly1305(outgoing).encrypt(_NONCE, shares, None)
        session.expected = protocol.Tag.DELIVERED
        return protocol.ShareKeys(sealed)

    def _mask(self, session: Session, delivered: protocol.Delivered) -> protocol.MaskedInput:
        _check_quorum(session, delivered.shares, "dealt shares")
        session.peers = {place: session.peers[place] for place in delivered.shares}
        vector = masking.Vector(session.advertised.layout)
        vector.add(session.vector)
        vector.add_self_mask(session.self_seed, session.cohort)
        for place, peer in session.peers.items():
            try:
                cipher = ChaCha20Poly1305(peer.incoming_key)
                peer.shares = cipher.decrypt(_NONCE, delivered.shares[place], None)
            except InvalidTag:
                raise IntegrityError("a peer's shares were altered") from None
            if place != session.place:
                vector.add_pair_mask(
                    session.mask_seed,
                    peer.mask_key,
                    session.cohort,
                    place=session.place,
                    peer=place,
                )
        # Two sums of one round, over cohorts that differ by this device, would give it away.
        self.record(session.job, session.number)
        session.vector = b""
        session.expected = protocol.Tag.SURVIVORS
        return protocol.MaskedInput(vector.to_bytes())

    def _sign(self, session: Session, survivors: protocol.Survivors) -> protocol.Signature:
        _check_quorum(session, survivors.places, "survived")
        session.survivors = survivors.places
        session.expected = protocol.Tag.SIGNATURES
        listed = protocol.SurvivorList(session.cohort, survivors.places)
        return protocol.Signature(signing.sign(listed, self.credentials.key))

    def _reveal(self, session: Session, signatures: protocol.Signatures) -> protocol.Unmasking:
        _check_quorum(session, signatures.signed_lists, "signed the survivor list")
        listed = protocol.SurvivorList(session.cohort, session.survivors)
        for place, signed in signatures.signed_lists.items():
            theirs = signing.verify(protocol.SurvivorList, signed, session.peers[place].signing_key)
            _require(place in listed.places and theirs == listed, "the survivor lists differ")
        shares = {
            place: peer.shares[:SEED_BYTES] if place in listed.places else peer.shares[SEED_BYTES:]
            for place, peer in session.peers.items()
        }
        return protocol.Unmasking(shares, session.self_seed)


def _check_quorum(session: Session, places: Collection[int], did: str) -> None:
    distinct = set(places)
    _require(session.place in distinct and distinct <= set(session.peers), f"strangers {did}")
    count, needed = len(distinct), session.needed
    _require(count >= needed, f"{count} devices {did}, and {needed} are needed")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise IntegrityError(f"the secure sum is not safe: {otherwise}")
