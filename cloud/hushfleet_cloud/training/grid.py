"""A Flower Grid over one open stream for each device, so that nothing polls.

As on a SuperLink, a message outlives a timeout until its TTL, and one whose node has gone gets an
error for its reply. Unlike there, the TTL runs on the cloud's clock alone, since a device's may be
wrong, and a node that is still at work is not listed.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from hushfleet.federation import flower
from hushfleet.support.clock import SYSTEM_CLOCK, Clock


class Closed(Exception):
    """The job is no longer run here."""


@dataclass
class _Node:
    device: str
    send: Callable[[bytes | None], object]  # None ends the stream
    unanswered: set[str] = field(default_factory=set)  # message ids


@dataclass
class _Question:
    """A message that was sent to a node, and its reply once there is one."""

    message: Message  # without its content
    expires: float
    reply: Message | None = None


class StreamGrid(Grid):
    """The ServerApp's thread uses the Grid methods, and the gRPC handlers use the rest."""

    def __init__(self, run: int, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._run = flower.Run.create_empty(run)
        flower.act_as(run, flower.SERVER_NODE)
        self._change = threading.Condition()
        self._ids = itertools.count(flower.SERVER_NODE + 1)
        self._nodes: dict[int, _Node] = {}
        self._asked: dict[str, _Question] = {}  # by message id
        self._closed = False

    @contextmanager
    def joined(self, device: str, send: Callable[[bytes | None], object]) -> Iterator[int]:
        """Make a device's stream a node while it is open, and yield the node's number.

        The device's earlier stream is ended, so that it cannot count twice toward a quorum.
        """
        with self._change:
            for earlier in [n for n, node in self._nodes.items() if node.device == device]:
                self._nodes.pop(earlier).send(None)
                self._change.notify_all()
            number = next(self._ids)
            self._nodes[number] = _Node(device, send)
            if self._closed:
                send(None)
        try:
            yield number
        finally:
            with self._change:
                self._nodes.pop(number, None)
                self._change.notify_all()

    def receive(self, number: int, data: bytes) -> None:
        """Take a reply from a node. Only its first reply to a message of its own counts."""
        reply = flower.from_bytes(data)
        asked = reply.metadata.reply_to_message_id
        with self._change:
            node = self._nodes.get(number)
            if not node or asked not in node.unanswered:
                return
            node.unanswered.remove(asked)
            question = self._asked.get(asked)
            if question and not self._outcome(question):
                # Who answered is known from the stream, so none of the reply's metadata is kept.
                body = reply.error if reply.has_error() else reply.content
                question.reply = Message(body, reply_to=question.message)
                self._change.notify_all()

    def devices(self) -> set[str]:
        with self._change:
            return {node.device for node in self._nodes.values()}

    def check_open(self) -> None:
        if self._closed:
            raise Closed

    def close(self) -> None:
        with self._change:
            self._closed = True
            for node in self._nodes.values():
                node.send(None)
            self._change.notify_all()

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    @property
    def run(self) -> flower.Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        with self._change:
            self.check_open()
            return [number for number, node in self._nodes.items() if not node.unanswered]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        now = self._clock.monotonic()
        with self._change:
            self._asked = {i: q for i, q in self._asked.items() if q.expires > now}
        for message in messages:
            asked = flower.stamp(message)
            data = flower.to_bytes(message)
            with self._change:
                self._asked[asked] = _Question(flower.emptied(message), now + message.metadata.ttl)
                node = self._nodes.get(message.metadata.dst_node_id)
                if node and not self._closed:
                    node.unanswered.add(asked)
                    node.send(data)
            ids.append(asked)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        with self._change:
            for asked in message_ids:
                if asked in self._asked and (reply := self._outcome(self._asked[asked])):
                    del self._asked[asked]
                    replies.append(reply)
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        deadline = self._clock.monotonic() + (math.inf if timeout is None else timeout)
        ids = self.push_messages(messages)
        with self._change:
            for question in [self._asked[asked] for asked in ids]:
                while not (
                    self._closed or self._outcome(question) or self._clock.monotonic() > deadline
                ):
                    self._change.wait(min(deadline, question.expires) - self._clock.monotonic())
            self.check_open()
            return self.pull_messages(ids)

    def _outcome(self, question: _Question) -> Message | None:
        """Return the reply, an error if none can come any more, or None if one still may."""
        if question.reply:
            return question.reply
        if question.message.metadata.dst_node_id not in self._nodes:
            error = Error(flower.ErrorCode.NODE_UNAVAILABLE, "the node has gone")
        elif self._clock.monotonic() > question.expires:
            error = Error(flower.ErrorCode.MESSAGE_UNAVAILABLE, "the message has expired")
        else:
            return None
        return Message(error, reply_to=question.message)
