"""Readings from an MQTT broker, at QoS 1."""

import contextlib
from collections import Counter, deque
from typing import Any

import msgspec
from paho.mqtt import client as paho
from paho.mqtt.reasoncodes import ReasonCode

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.broker import BrokerConnection
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker
from hushfleet_edge.sources.live import BoundedBuffer, LiveSource
from hushfleet_edge.sources.readings import Origin

_MAX_IN_FLIGHT = 4096  # messages that a broker may send again. Mosquitto's default is 20.
_ROOM_TIMEOUT_S = 30  # that a reading may wait for room, unacknowledged. The keepalive is 60.


def open_mqtt(
    broker: Broker, device: str, counts: Counter[str], clock: Clock = SYSTEM_CLOCK
) -> LiveSource:
    buffer = BoundedBuffer(clock)
    subscriber = _Subscriber(broker, device, buffer)
    origin = Origin(broker.topic, real_time=True)
    return LiveSource(origin, buffer, counts, disconnect=subscriber.close)


class _Subscriber:
    """Puts each message into the buffer. The broker keeps the session while the agent restarts.

    paho acknowledges a message when its callback returns, so by then it must be in the buffer.
    """

    def __init__(self, broker: Broker, device: str, buffer: BoundedBuffer) -> None:
        self._broker = broker
        self._buffer = buffer
        self._recent = deque[int](maxlen=_MAX_IN_FLIGHT)  # hashes of the last messages
        self._connection = BrokerConnection(broker, f"hushfleet-{device}-in", keep_session=True)
        client = self._connection.client
        # A broker that has restarted may have forgotten the session, so each connection subscribes.
        self._connection.on_accepted = lambda: client.subscribe(broker.topic, qos=1)
        self._connection.on_lost = buffer.mark_loss
        # Not on_message: the session may still hold the topic of earlier settings.
        client.message_callback_add(broker.topic, self._on_message)
        client.on_subscribe = self._on_subscribe
        client.loop_start()

    def close(self) -> None:
        self._connection.close()

    def _on_subscribe(
        self, _client: paho.Client, _data: None, _id: int, granted: list[ReasonCode], *_: Any
    ) -> None:
        if granted[0].is_failure:
            fault = f"the broker at {self._broker.address} refuses the topic {self._broker.topic}"
            warn(InputError(fault, "Let the agent's user subscribe to it."))

    def _on_message(self, _client: paho.Client, _data: None, message: paho.MQTTMessage) -> None:
        payload = bytes(message.payload)
        mark = hash((message.mid, payload))
        repeated = message.dup and mark in self._recent  # its acknowledgement was lost
        if not message.retain and not repeated:  # a retained message is an old reading
            self._recent.append(mark)
            self._buffer.put(_as_lines(payload), timeout_s=_ROOM_TIMEOUT_S)


def _as_lines(payload: bytes) -> bytes:
    """End the message's last line, and put a JSON object of several lines on one."""
    if payload.lstrip().startswith(b"{") and b"\n" in payload:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            payload = msgspec.json.format(payload, indent=-1)
    return payload + b"\n"
