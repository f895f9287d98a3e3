"""A device's end of a secure sum. It checks everything that the server tells it."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from hushfleet.access.pki import signing
from hushfleet.access.pki.credentials import Credentials
from hushfleet.secagg import masking, protocol
from hushfleet.secagg.masking import SEED_BYTES
from hushfleet.secagg.padding import Padding
from hushfleet.secagg.protocol import AdvertiseKeys, Offer
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

_NONCE = bytes(12)  # each key seals one message


class Peer(msgspec.Struct):
    """What a device holds of one member of its cohort."""

    signing_key: bytes
    mask_key: bytes
    incoming_key: bytes  # which opens the shares that the peer dealt to this device
    shares: bytes = b""  # of its self seed, then of its mask seed


class Session(msgspec.Struct):
    """What a device remembers between the steps of one sum. It never leaves the device."""

    min_cohort: int
    max_cohort: int
    offer: Offer
    advertised: AdvertiseKeys
    vector: bytes  # which gets its pad once the cohort is known
    shared_key: bytes
    channel_seed: bytes
    mask_seed: bytes
    self_seed: bytes
    expected: protocol.Tag | None = protocol.Tag.COHORT  # the next step, or None once it is over
    cohort: bytes = b""  # its digest
    place: int = 0
    needed: int = 0  # the threshold
    peers: dict[int, Peer] = {}  # by place, this device included
    survivors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Participant:
    """A device, and the rules by which it accepts peers."""

    credentials: Credentials
    revoked: Collection[bytes]  # public keys
    invited: Callable[[bytes], bool]  # whether the holder of a public key may take part
    before_contributing: Callable[[], None]  # called before the vector leaves; it raises to refuse

    def begin(
        self, arrays: Arrays, *, shared_key: bytes, task: bytes, min_cohort: int, max_cohort: int
    ) -> Session:
        """Start a sum of these arrays. The session's `offer` is the first answer to send.

        `shared_key` is the one that the server lacks. `task` is a digest of all that the arrays
        were computed from.
        """
        layout, vector = masking.encode(arrays, max_cohort)
        channel_seed, mask_seed, self_seed = (secrets.token_bytes(SEED_BYTES) for _ in range(3))
        advertised = AdvertiseKeys(
            task=task,
            layout=layout,
            channel_key=masking.public_key(channel_seed),
            mask_key=masking.public_key(mask_seed),
            self_seed_digest=digest(self_seed),
        )
        signed_keys = signing.sign(advertised, self.credentials.key)
        return Session(
            min_cohort=min_cohort,
            max_cohort=max_cohort,
            offer=Offer(self.credentials.certificate, signed_keys),
            advertised=advertised,
            vector=vector,
            shared_key=shared_key,
            channel_seed=channel_seed,
            mask_seed=mask_seed,
            self_seed=self_seed,
        )

    def advance(self, session: Session, step: protocol.Step) -> msgspec.Struct:
        """Answer the server's next step. Each is taken once, in order, and a refusal is final."""
        expected = session.expected
        session.expected = None
        match step:
            case protocol.Cohort() if expected is protocol.Tag.COHORT:
                return self._share_keys(session, step)
            case protocol.Delivered() if expected is protocol.Tag.DELIVERED:
                return self._mask_input(session, step)
            case protocol.Survivors() if expected is protocol.Tag.SURVIVORS:
                return self._sign_survivors(session, step)
            case protocol.Signatures() if expected is protocol.Tag.SIGNATURES:
                return self._unmask(session, step)
        raise IntegrityError("a step of the secure sum came out of turn")

    def _share_keys(self, session: Session, cohort: protocol.Cohort) -> protocol.ShareKeys:
        size = len(cohort.offers)
        _require(session.min_cohort <= size <= session.max_cohort, f"the cohort has {size} devices")
        _require(session.offer in cohort.offers, "the cohort leaves this device out")
        opened = [offer.open(self.credentials.authority) for offer in cohort.offers]
        _require(len({peer.name for peer, _ in opened}) == size, "a device is in the cohort twice")
        for peer, advertised in opened:
            _require(peer.public_key not in self.revoked, f"{peer.name} is revoked")
            _require(self.invited(peer.public_key), f"{peer.name} is not in the job")
            same_subject = advertised.subject == session.advertised.subject
            _require(same_subject, f"{peer.name} was sent another job, round or model")

        session.cohort = cohort.digest()
        session.place = cohort.offers.index(session.offer)
        session.needed = protocol.threshold(size, session.min_cohort)
        _pad(session, names=[peer.name for peer, _ in opened])
        self_shares = masking.split(session.self_seed, session.needed, size)
        mask_shares = masking.split(session.mask_seed, session.needed, size)
        sealed = {}
        for place, (peer, advertised) in enumerate(opened):
            channel = session.channel_seed, advertised.channel_key, session.cohort
            outgoing = masking.share_key(*channel, dealer=session.place, recipient=place)
            incoming = masking.share_key(*channel, dealer=place, recipient=session.place)
            session.peers[place] = Peer(
                signing_key=peer.public_key, mask_key=advertised.mask_key, incoming_key=incoming
            )
            shares = self_shares[place] + mask_shares[place]
            sealed[place] = ChaCha20Poly1305(outgoing).encrypt(_NONCE, shares, None)
        session.expected = protocol.Tag.DELIVERED
        return protocol.ShareKeys(sealed)

    def _mask_input(self, session: Session, delivered: protocol.Delivered) -> protocol.MaskedInput:
        _check_quorum(session, delivered.shares, "dealt shares")
        session.peers = {place: session.peers[place] for place in delivered.shares}
        vector = masking.Vector.from_bytes(session.advertised.layout, session.vector)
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
        self.before_contributing()
        session.vector = b""
        session.expected = protocol.Tag.SURVIVORS
        return protocol.MaskedInput(vector.to_bytes())

    def _sign_survivors(
        self, session: Session, survivors: protocol.Survivors
    ) -> protocol.Signature:
        _check_quorum(session, survivors.places, "survived")
        session.survivors = survivors.places
        session.expected = protocol.Tag.SIGNATURES
        listed = protocol.SurvivorList(session.cohort, survivors.places)
        return protocol.Signature(signing.sign(listed, self.credentials.key))

    def _unmask(self, session: Session, signatures: protocol.Signatures) -> protocol.Unmasking:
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


def _pad(session: Session, names: list[str]) -> None:
    task, layout = session.advertised.subject
    padding = Padding.of(
        session.shared_key, task=task, layout=layout, cohort=session.cohort, names=names
    )
    vector = masking.Vector.from_bytes(layout, session.vector)
    padding.seal(vector, session.place)
    session.vector = vector.to_bytes()


def _check_quorum(session: Session, places: Collection[int], did: str) -> None:
    """Require that the places include this device's, are all its peers', and are enough."""
    distinct = set(places)
    _require(
        session.place in distinct and distinct <= set(session.peers),
        f"devices outside the sum {did}",
    )
    count = len(distinct)
    _require(count >= session.needed, f"{count} devices {did}, and {session.needed} are needed")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise IntegrityError(f"the secure sum is not safe: {otherwise}")
