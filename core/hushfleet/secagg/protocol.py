"""The messages of a secure sum (Bonawitz et al., CCS 2017, with its consistency check).

    the cloud sends      each device answers
    Task                 Offer     does the work, keeps the result, and signs fresh public keys
    Cohort               Dealt     Shamir shares of its two seeds, encrypted to each peer
    Delivered            Masked    the result, under a self mask and a mask for each peer
    Survivors            Signature its word on who is in the sum
    Signatures           Revealed  survivors' self-mask shares, and dropouts' key shares

The work comes first, so a slow device is left out of the cohort and is no dropout from it.
Devices are known by their place in the cohort.
"""

import enum
from typing import Literal, TypeVar

import msgspec
from flwr.app import ConfigRecord, Message, RecordDict

from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Identity, Role
from hushfleet.job import DatasetStatistics, digest
from hushfleet.ml.magnitudes import Typical
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document

T = TypeVar("T")
RECORD = "secure-sum"

# The name, ring and shape of each array in a sum.
VectorLayout = tuple[tuple[str, Literal["int32", "float64"], tuple[int, ...]], ...]


class Tag(enum.StrEnum):
    """Each step's name on the wire, which stays the same whatever its class is called."""

    TASK = "task"
    COHORT = "cohort"
    DELIVERED = "delivered"
    SURVIVORS = "survivors"
    SIGNATURES = "signatures"


class Step(msgspec.Struct, frozen=True, tag_field="step"):
    """What the cloud sends."""


class Task(Step, frozen=True, tag=Tag.TASK.value):
    signed_job: bytes
    number: int
    devices: int  # how many were asked, which bounds what each may add
    statistics: DatasetStatistics | None = None
    baseline: bytes = b""
    magnitudes: Typical = ()
    signed_lease: bytes = b""


class AdvertiseKeys(Document, frozen=True):
    KIND = "secure sum advert"

    task: bytes  # a digest of the job, the round and the model that was sent
    layout: VectorLayout
    channel_key: bytes
    mask_key: bytes
    self_seed_digest: bytes


class Offer(msgspec.Struct, frozen=True):
    certificate: bytes
    signed_advertised: bytes

    def open(self, authority: bytes) -> tuple[Identity, AdvertiseKeys]:
        peer = certificates.identify(self.certificate, authority)
        if peer.role is not Role.DEVICE:
            raise IntegrityError(f"{peer.name} is not a device")
        return peer, signing.verify(AdvertiseKeys, self.signed_advertised, peer.public_key)


class Cohort(Step, frozen=True, tag=Tag.COHORT.value):
    offers: tuple[Offer, ...]

    def digest(self) -> bytes:
        """Every key in the sum derives from this, and so from the task and from who takes part."""
        return digest(
            *(digest(offer.certificate, offer.signed_advertised) for offer in self.offers)
        )


class ShareKeys(msgspec.Struct, frozen=True):
    shares: dict[int, bytes]  # by recipient


class Delivered(Step, frozen=True, tag=Tag.DELIVERED.value):
    shares: dict[int, bytes]  # by dealer


class MaskedInput(msgspec.Struct, frozen=True):
    vector: bytes


class Survivors(Step, frozen=True, tag=Tag.SURVIVORS.value):
    places: tuple[int, ...]


class SurvivorList(Document, frozen=True):
    KIND = "survivor list"

    cohort: bytes
    places: tuple[int, ...]


class Signature(msgspec.Struct, frozen=True):
    signed_list: bytes


class Signatures(Step, frozen=True, tag=Tag.SIGNATURES.value):
    signed_lists: dict[int, bytes]


class Unmasking(msgspec.Struct, frozen=True):
    shares: dict[int, bytes]  # by dealer, one of its two
    self_seed: bytes  # which spares the cloud from rebuilding it


Request = Task | Cohort | Delivered | Survivors | Signatures


def threshold(cohort: int, minimum: int) -> int:
    """Above two thirds, so that no two survivor lists can both gather enough signatures."""
    return max(2 * cohort // 3 + 1, minimum)


def pack(value: msgspec.Struct) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({"body": msgspec.msgpack.encode(value)})})


def body(content: RecordDict) -> bytes:
    data = content.config_records.get(RECORD, ConfigRecord()).get("body")
    if not isinstance(data, bytes):
        raise IntegrityError("a training message is not part of a secure sum")
    return data


def unpack(content: RecordDict, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(body(content), type=kind)
    except msgspec.DecodeError:
        raise IntegrityError("a training message is damaged") from None


def request(message: Message) -> Request:
    return unpack(message.content, Request)  # type: ignore[arg-type]  # msgspec takes unions
