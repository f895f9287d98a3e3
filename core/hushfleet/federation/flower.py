"""Every private Flower name that Hushfleet uses, so that an upgrade breaks in one place."""

import secrets

from flwr.app import Message
from flwr.common import serde
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from hushfleet.errors import IntegrityError

__all__ = ["Run", "act_as", "from_bytes", "stamp", "to_bytes"]

SERVER_NODE = 1


def act_as(run: int, node: int) -> None:
    """Flower addresses new messages from these process-wide values."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run, node, run


def stamp(message: Message) -> str:
    """Give a message the id that its reply will quote."""
    message.metadata.__dict__["_message_id"] = secrets.token_hex(16)
    return message.metadata.message_id


def to_bytes(message: Message) -> bytes:
    return serde.message_to_proto(message).SerializeToString()


def from_bytes(data: bytes) -> Message:
    try:
        return serde.message_from_proto(MessageProto.FromString(data))
    except Exception:  # Flower has no one type for these
        raise IntegrityError("a training message is damaged") from None
