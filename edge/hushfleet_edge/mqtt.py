"""Readings from a broker, and answers to one. The client reconnects by itself."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

from hushfleet.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker
from hushfleet_edge.sources.live import Inlet

MAX_WAITING_ANSWERS = 5000


class Subscriber:
    """The session lasts, so the broker keeps what comes while the agent restarts."""

    def __init__(self, broker: Broker, device: str) -> None:
        self._broker, self._client = broker, _client(broker, f"hushfleet-{device}-in", clean=False)
        try:
            self._client.subscribe(broker.topic)  # not connected, so this only checks the filter
        except ValueError:
            raise InputError(f"{broker.topic!r} is not an MQTT topic") from None

    def __call__(self, inlet: Inlet) -> None:
        def connected(client: paho.Client, _: None, flags: Any, reason: Any, *__: Any) -> None:
            if _accepted(self._broker, reason):
                client.subscribe(self._broker.topic, qos=1)

        def received(_: paho.Client, __: None, message: paho.MQTTMessage) -> None:
            topic = self._broker.topic
            # A retained message is an old reading, and a lasting session may hold an old topic.
            if not message.retain and paho.topic_matches_sub(topic, message.topic):
                inlet.put(_as_lines(bytes(message.payload)))

        self._client.on_connect, self._client.on_message = connected, received
        self._client.on_disconnect = lambda *_: inlet.lose()
        self._client.loop_forever(retry_first_connection=True)


class Publisher:
    def __init__(self, broker: Broker, device: str) -> None:
        self._broker, self._client = broker, _client(broker, f"hushfleet-{device}-out", clean=True)
        self._client.on_connect = self._connected
        self._client.on_publish = self._count
        self._sent = self._confirmed = 0
        self._client.loop_start()

    def __call__(self, answers: Sequence[object]) -> None:
        for answer in answers:
            sent = self._client.publish(self._broker.topic, msgspec.json.encode(answer), qos=1)
            if sent.rc == paho.MQTT_ERR_QUEUE_SIZE:
                warn(f"the broker at {self._broker.address} is behind, and misses local answers")
            else:
                self._sent += 1

    def close(self, patience_s: float = 5) -> None:
        deadline = time.monotonic() + patience_s
        while self._confirmed < self._sent and time.monotonic() < deadline:
            time.sleep(0.02)
        self._client.disconnect()

    def _connected(self, _: paho.Client, __: None, flags: Any, reason: Any, *___: Any) -> None:
        _accepted(self._broker, reason)

    def _count(self, *_: object) -> None:
        self._confirmed += 1


def _as_lines(payload: bytes) -> bytes:
    """A JSON object may be laid out over several lines."""
    if payload.lstrip().startswith(b"{") and b"\n" in payload:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            payload = msgspec.json.format(payload, indent=-1)
    return payload + b"\n"


def _client(broker: Broker, name: str, *, clean: bool) -> paho.Client:
    client = paho.Client(CallbackAPIVersion.VERSION2, name, clean)
    if broker.username:
        client.username_pw_set(broker.username, broker.password)
    if broker.secure:
        try:
            client.tls_set(str(broker.authority) if broker.authority else None)
        except OSError as error:
            raise InputError(f"cannot use {broker.authority}: {error.strerror}") from None
    hint = "Check that it runs there" + (", with TLS." if broker.secure else ".")
    fault = InputError(f"no answer from the broker at {broker.address}", hint)
    client.on_connect_fail = lambda *_: warn(fault)
    client.max_queued_messages_set(MAX_WAITING_ANSWERS)
    client.reconnect_delay_set(1, 30)
    client.connect_async(broker.host, broker.address.port)
    return client


def _accepted(broker: Broker, reason: Any) -> bool:
    if reason.is_failure:
        hint = "Check the username and password."
        warn(InputError(f"the broker at {broker.address} refuses the agent: {reason}", hint))
    return not reason.is_failure
