"""Every private Flower name that Hushfleet uses, so that an upgrade breaks in one place."""

import contextlib
import secrets

from flwr.app import Message, Metadata, RecordDict
from flwr.app.message.message import remove_content_from_message as emptied
from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID as SERVER_NODE
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from hushfleet.support.errors import IntegrityError

__all__ = [
    "SERVER_NODE",
    "ErrorCode",
    "Run",
    "act_as",
    "emptied",
    "from_bytes",
    "local_reply",
    "stamp",
    "to_bytes",
]


def act_as(run: int, node: int) -> None:
    """Set the process-wide run and sender that Flower puts on each new message."""
    TaskIdentity.run_id = run
    TaskIdentity.task_id = run
    TaskIdentity.node_id = node


def stamp(message: Message) -> str:
    """Give a message the id that its reply will quote."""
    message.metadata.__dict__["_message_id"] = secrets.token_hex(16)
    return message.metadata.message_id


def local_reply(content: RecordDict) -> Message:
    """Return a message to hand to a strategy in this process, which need not be part of a run."""
    metadata = Metadata(
        run_id=0,
        message_id="",
        src_node_id=0,
        dst_node_id=0,
        reply_to_message_id="",
        group_id="",
        created_at=0.0,
        ttl=1.0,
        message_type="train",
    )
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def to_bytes(message: Message) -> bytes:
    return serde.message_to_proto(message).SerializeToString()


def from_bytes(data: bytes) -> Message:
    with contextlib.suppress(Exception):  # Flower has no one type for these
        message = serde.message_from_proto(MessageProto.FromString(data))
        if message.has_content() != message.has_error():
            return message
    raise IntegrityError("a training message is damaged")
