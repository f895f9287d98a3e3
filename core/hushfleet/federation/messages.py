"""Packing the messages of a secure sum into Flower's records, and out of them."""

from typing import TypeVar

import msgspec
from flwr.app import ConfigRecord, Message, RecordDict

from hushfleet.federation.task import Task
from hushfleet.secagg.protocol import Cohort, Delivered, Signatures, Survivors
from hushfleet.support.errors import IntegrityError

T = TypeVar("T")
Request = Task | Cohort | Delivered | Survivors | Signatures

RECORD = "secure-sum"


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
