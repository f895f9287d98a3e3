"""A Flower Grid over one open stream for each device, so that nothing polls."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from hushfleet.federation import flower


class Closed(Exception):
    """The job is no longer run here."""


@dataclass
class _Node:
    device: str
    send: Callable[[bytes | None], object]  # None ends the stream
    busy: bool = False  # with a message, so it is not asked into another round


class StreamGrid(Grid):
    """The ServerApp's thread uses the Grid methods, and the gRPC handlers use the rest."""

    def __init__(self, run: int) -> None:
        self._run = flower.Run.create_empty(run)
        flower.act_as(run, flower.SERVER_NODE)
        self._change = threading.Condition()
        self._ids = itertools.count(flower.SERVER_NODE + 1)
        self._nodes: dict[int, _Node] = {}
        self._asked: dict[str, int] = {}  # message id -> node
        self._replies: dict[str, Message] = {}
        self._closed = False

    @contextmanager
    def joined(self, device: str, send: Callable[[bytes | None], object]) -> Iterator[int]:
        """A device is one node at a time, so that it cannot count twice toward a quorum."""
        with self._change:
            for earlier in [n for n, node in self._nodes.items() if node.device == device]:
                self._nodes.pop(earlier).send(None)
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

    def receive(self, node: int, data: bytes) -> None:
        reply = flower.from_bytes(data)
        asked = reply.metadata.reply_to_message_id
        with self._change:
            if node in self._nodes:
                self._nodes[node].busy = False
            if self._asked.get(asked) == node == reply.metadata.src_node_id:
                self._replies[asked] = reply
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
            return [number for number, node in self._nodes.items() if not node.busy]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(flower.stamp(message))
            data, number = flower.to_bytes(message), message.metadata.dst_node_id
            with self._change:
                self._asked[ids[-1]] = number
                if number in self._nodes and not self._closed:
                    self._nodes[number].busy = True
                    self._nodes[number].send(data)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._change:
            ready = [asked for asked in message_ids if asked in self._replies]
            for asked in ready:
                del self._asked[asked]
            return [self._replies.pop(asked) for asked in ready]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids = self.push_messages(messages)

        def settled() -> bool:
            return all(i in self._replies or self._asked[i] not in self._nodes for i in ids)

        with self._change:
            self._change.wait_for(lambda: self._closed or settled(), timeout)
            self.check_open()
            replies = self.pull_messages(ids)
            for late in ids:
                self._asked.pop(late, None)
        return replies
