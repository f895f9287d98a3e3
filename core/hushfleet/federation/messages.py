"""The messages that lead up to a secure sum, and packing all messages into Flower's records."""

from typing import TypeVar

import msgspec
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from hushfleet.job import STATISTICS
from hushfleet.secagg.protocol import Cohort, Delivered, Signatures, Step, Survivors
from hushfleet.support.errors import IntegrityError

T = TypeVar("T")

RECORD = "secure-sum"


class CatchUp(Step, frozen=True, tag="catch up"):
    """Gives a device the entries of a job's history that it lacks. It answers with a Position."""

    signed_job: bytes
    wrapped_key: bytes = b""  # the job key, which comes with the first entry
    entries: tuple[bytes, ...] = ()


class Position(msgspec.Struct, frozen=True):
    """How much of a job's history a device has."""

    recipient: bytes  # under which its copy of the job key is listed
    head: bytes  # empty if it has none


class StartSum(Step, frozen=True, tag="start"):
    """Asks a device to compute its part of the job's next sum. It answers with an Offer."""

    number: int


Request = CatchUp | StartSum | Cohort | Delivered | Survivors | Signatures


def message_type(number: int, rounds: int) -> str:
    """Return the type of the Flower message that starts the sum with this number."""
    if number <= STATISTICS:
        return MessageType.QUERY
    return MessageType.TRAIN if number <= rounds else MessageType.EVALUATE


def pack(value: msgspec.Struct) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({"body": msgspec.msgpack.encode(value)})})


def body(content: RecordDict) -> bytes:
    """Return the bytes that `pack` put into a message's content."""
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
    """Return whichever step the cloud sent."""
    return unpack(message.content, Request)  # type: ignore[arg-type]  # msgspec takes unions
