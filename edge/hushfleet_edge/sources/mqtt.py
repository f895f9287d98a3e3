"""Readings from an MQTT broker, at QoS 1."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from paho.mqtt import client as paho
from paho.mqtt.reasoncodes import ReasonCode

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.broker import BrokerConnection
from hushfleet_edge.health import warn
from hushfleet_edge.settings import SourceSettings, topic_matches, unshared
from hushfleet_edge.sources.base import MAX_IN_FLIGHT, Receipt
from hushfleet_edge.sources.live import BoundedBuffer, LiveSource
from hushfleet_edge.sources.messages import MessageFeed
from hushfleet_edge.sources.readings import Origin

_ROOM_TIMEOUT_S = 30  # that a reading may wait for room, unacknowledged. The keepalive is 60.


def open_mqtt(
    settings: SourceSettings,
    *,
    device: str,
    counts: Counter[str],
    marks: Iterable[bytes] | None,
    clock: Clock,
) -> LiveSource:
    """Subscribe. `marks` are those of the messages that an earlier run has journalled.

    With None, only listen in: with no session, and taking nothing from a shared subscription.
    """
    buffer = BoundedBuffer(clock)
    subscriber = _Subscriber(settings, device, buffer, marks)
    return LiveSource(
        Origin(settings.subscriptions[0], real_time=True),
        buffer,
        counts,
        new_feed=functools.partial(MessageFeed, topics=settings.topics, join=not settings.hold),
        pause=subscriber.pause,
        disconnect=subscriber.close,
    )


class _Subscriber:
    """Puts each message into the buffer, with a receipt by which it is acknowledged once safe.

    The broker keeps the session, and all that is not acknowledged, while the agent restarts.
    """

    def __init__(
        self,
        settings: SourceSettings,
        device: str,
        buffer: BoundedBuffer,
        marks: Iterable[bytes] | None,
    ) -> None:
        assert settings.broker
        self._broker = settings.broker
        self._filters = settings.subscriptions
        self._buffer = buffer
        self._recent = dict.fromkeys(marks or ())  # of the last messages, oldest first
        self._breaks = 0  # in the connection
        self._paused = False
        if marks is None:
            self._connection = BrokerConnection(self._broker, f"hushfleet-{device}-doctor")
            wanted = [(unshared(each), 0) for each in self._filters]
        else:
            self._connection = BrokerConnection(
                self._broker, f"hushfleet-{device}-in", keep_session=True
            )
            wanted = [(each, 1) for each in self._filters]
        client = self._connection.client
        # A broker that has restarted may have forgotten the session, so each connection subscribes.
        self._connection.on_accepted = lambda: client.subscribe(wanted)
        self._connection.on_lost = self._on_lost
        client.manual_ack_set(True)
        client.on_message = self._on_message
        client.on_subscribe = self._on_subscribe
        client.loop_start()

    def pause(self) -> None:
        """Leave all later messages to the broker."""
        self._paused = True

    def close(self) -> None:
        self._connection.close()

    def _on_lost(self) -> None:
        self._breaks += 1
        self._buffer.mark_loss()

    def _on_subscribe(
        self, _client: paho.Client, _data: None, _id: int, granted: list[ReasonCode], *_: Any
    ) -> None:
        for topic, reason in zip(self._filters, granted, strict=False):
            if reason.is_failure:
                fault = f"the broker at {self._broker.address} refuses the topic {topic}"
                warn(InputError(fault, "Let the agent's user subscribe to it."))

    def _on_message(self, _client: paho.Client, _data: None, message: paho.MQTTMessage) -> None:
        if self._paused:
            return
        topic = message.topic
        payload = bytes(message.payload)
        identity = f"{message.mid} {topic} ".encode() + payload
        mark = hashlib.blake2b(identity, digest_size=8).digest()
        repeated = message.dup and mark in self._recent  # its acknowledgement was lost
        # A retained message is an old reading, and the session may hold an earlier topic.
        wanted = not message.retain and any(topic_matches(f, topic) for f in self._filters)
        self._recent.pop(mark, None)
        self._recent[mark] = None
        if len(self._recent) > MAX_IN_FLIGHT:
            del self._recent[next(iter(self._recent))]
        acknowledge = functools.partial(self._acknowledge, message.mid, self._breaks)
        taken = self._buffer.put(
            _as_lines(payload) if wanted and not repeated else b"",
            timeout_s=_ROOM_TIMEOUT_S,
            topic=topic,
            receipt=Receipt(mark, acknowledge) if message.qos else None,
        )
        if message.qos and not taken:
            acknowledge()

    def _acknowledge(self, number: int, breaks: int) -> None:
        if breaks == self._breaks:  # after a break, the number may be another message's
            self._connection.client.ack(number, qos=1)


def _as_lines(payload: bytes) -> bytes:
    """End the message's last line, and put a JSON object of several lines on one."""
    payload = payload.removeprefix(b"\xef\xbb\xbf")
    if payload.lstrip().startswith(b"{") and b"\n" in payload:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            payload = msgspec.json.format(payload, indent=-1)
    return payload + b"\n"
