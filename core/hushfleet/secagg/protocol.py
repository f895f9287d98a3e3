"""The messages of a secure sum (Bonawitz et al., CCS 2017, with its consistency check).

    the server sends   each device answers
    (the work to do)   Offer         its certificate, and AdvertiseKeys: fresh public keys, signed
    Cohort             ShareKeys     Shamir shares of its two seeds, encrypted to each peer
    Delivered          MaskedInput   its vector, under a pad, a self mask and pair masks
    Survivors          Signature     its signature on the list of who is in the sum
    Signatures         Unmasking     shares of survivors' self seeds, and of dropouts' mask seeds

A device computes its vector before it offers, so a slow device is left out of the cohort and does
not drop out of it. Devices are known by their place, which is their index in the cohort. The
server ends with a PaddedSum, which only the holders of the devices' shared key can open.
"""

import enum
from typing import Annotated, Literal

import msgspec

from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Identity, Role
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document, Versioned
from hushfleet.support.hashing import digest

_Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
# The name, type and shape of each array in a sum.
VectorLayout = tuple[tuple[str, Literal["int32", "float64"], _Shape], ...]


class Tag(enum.StrEnum):
    """Each step's name on the wire, which stays the same whatever its class is called."""

    COHORT = "cohort"
    DELIVERED = "delivered"
    SURVIVORS = "survivors"
    SIGNATURES = "signatures"


class Step(msgspec.Struct, frozen=True, tag_field="step"):
    """A message from the server to a device."""


class AdvertiseKeys(Document, frozen=True):
    """A device's public keys for one sum, and what it believes is being summed."""

    KIND = "secure sum advert"

    task: bytes  # a digest of all that the vector was computed from
    layout: VectorLayout
    channel_key: bytes  # for encrypting shares to this device
    mask_key: bytes  # for agreeing on pair masks
    self_seed_digest: bytes

    @property
    def subject(self) -> tuple[bytes, VectorLayout]:
        """What is being summed, which must be the same throughout a cohort."""
        return self.task, self.layout


class Offer(msgspec.Struct, frozen=True):
    """A device's offer to join the cohort."""

    certificate: bytes
    signed_keys: bytes = msgspec.field(name="signed_advert")  # an AdvertiseKeys

    def open(self, authority: bytes) -> tuple[Identity, AdvertiseKeys]:
        """Check the certificate and the signature, and return the device and its keys."""
        peer = certificates.identify(self.certificate, authority)
        if peer.role is not Role.DEVICE:
            raise IntegrityError(f"{peer.name} is not a device")
        return peer, signing.verify(AdvertiseKeys, self.signed_keys, peer.public_key)


class Cohort(Step, frozen=True, tag=Tag.COHORT.value):
    offers: tuple[Offer, ...]

    def digest(self) -> bytes:
        """Return the cohort's digest, which ties each key of the sum to its task and devices."""
        return digest(*(digest(offer.certificate, offer.signed_keys) for offer in self.offers))


class ShareKeys(msgspec.Struct, frozen=True):
    shares: dict[int, bytes]  # by recipient


class Delivered(Step, frozen=True, tag=Tag.DELIVERED.value):
    shares: dict[int, bytes]  # by dealer


class MaskedInput(msgspec.Struct, frozen=True):
    vector: bytes


class Survivors(Step, frozen=True, tag=Tag.SURVIVORS.value):
    places: tuple[int, ...]  # of the devices whose masked input arrived


class SurvivorList(Document, frozen=True):
    """What each survivor signs, so that all can tell that they were given the same list."""

    KIND = "survivor list"

    cohort: bytes
    places: tuple[int, ...]


class Signature(msgspec.Struct, frozen=True):
    signed_list: bytes


class Signatures(Step, frozen=True, tag=Tag.SIGNATURES.value):
    signed_lists: dict[int, bytes]  # by signer


class Unmasking(msgspec.Struct, frozen=True):
    shares: dict[int, bytes]  # by dealer: the share of one of its two seeds, and never both
    self_seed: bytes  # the sender's own, which spares the server from rebuilding it


class PaddedSum(Versioned, frozen=True):
    """A cohort's sum once its masks are off. Its tags fail if any of these fields is changed."""

    layout: VectorLayout
    cohort: bytes  # its digest
    names: tuple[str, ...]  # by place
    survivors: tuple[int, ...]  # the places whose vectors are in the sum
    vector: bytes


def threshold(cohort: int, minimum: int) -> int:
    """Return how many devices of a cohort must answer each step.

    It is above two thirds, so that no two survivor lists can both gather enough signatures.
    """
    return max(2 * cohort // 3 + 1, minimum)
