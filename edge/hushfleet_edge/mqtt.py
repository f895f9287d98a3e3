"""Readings from a broker, and answers to one: MQTT 3.1.1 at QoS 1. paho does the reconnecting."""

import contextlib
import logging
import queue
import ssl
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker
from hushfleet_edge.sources.live import BoundedBuffer

MAX_WAITING_ANSWERS = 5000
_MAX_IN_FLIGHT = 4096  # messages that a broker may send again. Mosquitto's default is 20.
_ROOM_S = 30  # that a reading may wait for room, unacknowledged. The keepalive is 60.
_CONFIRM_S = 5  # without a confirmation, after which answers no longer wait for the broker

log = logging.getLogger(__name__)


class _Connection:
    """Its owner sets the hooks and then starts the client's loop, whose thread calls them."""

    def __init__(self, broker: Broker, name: str, *, lasting: bool = False) -> None:
        self._broker, self._answered = broker, False
        self.accepted: Callable[[], object] = lambda: None
        self.lost: Callable[[], object] = lambda: None
        self.failed: Callable[[InputError], object] = warn
        self.client = client = paho.Client(CallbackAPIVersion.VERSION2, name, not lasting)
        client.username_pw_set(broker.username, broker.password)
        if broker.secure:
            try:
                client.tls_set(str(broker.authority) if broker.authority else None)
            except OSError as error:
                hint = "`authority` is the certificate of the broker's CA, in PEM."
                raise InputError(f"cannot use {broker.authority}: {error.strerror}", hint) from None
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.reconnect_delay_set(1, 30)
        client.connect_async(broker.host, broker.address.port)

    def close(self) -> None:
        connected = self.client.is_connected()
        self.client.disconnect()
        if connected:  # otherwise the thread may be in a long attempt, and has nothing to finish
            self.client.loop_stop()

    def _on_connect(
        self, _: paho.Client, __: None, ___: Any, reason: ReasonCode, *____: Any
    ) -> None:
        self._answered = True
        if reason.is_failure:
            self._fail(f"refuses the agent: {reason}", "Check the username and password.")
        else:
            self.accepted()

    def _on_connect_fail(self, *_: object) -> None:
        error = sys.exception()  # paho calls this while it handles the error
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "Set `authority` to its CA's file, and `host` to a name in its certificate."
            self._fail(f"is not trusted: {error.verify_message.rstrip('.')}", hint)
        else:
            self._unanswered(getattr(error, "strerror", None) or error)

    def _on_disconnect(self, *_: object) -> None:
        if not self._answered:
            self._unanswered("it closed the connection")
        self._answered = False
        self.lost()

    def _unanswered(self, cause: object) -> None:
        hint = f"Check that it runs there, {'with' if self._broker.secure else 'without'} TLS."
        self._fail(f"does not answer ({cause})", hint)

    def _fail(self, fault: str, hint: str) -> None:
        self.failed(InputError(f"the broker at {self._broker.address} {fault}", hint))


def probe(broker: Broker, timeout_s: float) -> None:
    """Raise unless the broker lets the agent in. It leaves the agent's own session alone."""
    outcomes = queue.SimpleQueue[InputError | None]()
    connection = _Connection(broker, "hushfleet-doctor")
    connection.accepted, connection.failed = lambda: outcomes.put(None), outcomes.put
    with contextlib.closing(connection):
        connection.client.loop_start()
        try:
            if fault := outcomes.get(timeout=timeout_s):
                raise fault
        except queue.Empty:
            fault = InputError(f"the broker at {broker.address} is silent", "Check host and port.")
            raise fault from None


class Subscriber:
    """The session lasts, so the broker keeps what comes while the agent restarts.

    paho acknowledges a message when its callback returns, so by then it must be in the inlet.
    """

    def __init__(self, broker: Broker, device: str, buffer: BoundedBuffer) -> None:
        self._broker, self._buffer = broker, buffer
        self._recent = deque[int](maxlen=_MAX_IN_FLIGHT)
        self._connection = _Connection(broker, f"hushfleet-{device}-in", lasting=True)
        client = self._connection.client
        # A broker that has restarted may have forgotten the session, so each connection subscribes.
        self._connection.accepted = lambda: client.subscribe(broker.topic, qos=1)
        self._connection.lost = buffer.lose
        # Not on_message: the session may still hold the topic of earlier settings.
        client.message_callback_add(broker.topic, self._on_message)
        client.on_subscribe = self._on_subscribe
        client.loop_start()

    def close(self) -> None:
        self._connection.close()

    def _on_subscribe(
        self, _: paho.Client, __: None, ___: int, granted: list[ReasonCode], *____: Any
    ) -> None:
        if granted[0].is_failure:
            fault = f"the broker at {self._broker.address} refuses the topic {self._broker.topic}"
            warn(InputError(fault, "Let the agent's user subscribe to it."))

    def _on_message(self, _: paho.Client, __: None, message: paho.MQTTMessage) -> None:
        payload = bytes(message.payload)
        mark = hash((message.mid, payload))
        # A retained message is an old reading. One whose acknowledgement was lost comes again.
        if not message.retain and not (message.dup and mark in self._recent):
            self._recent.append(mark)
            self._buffer.put(_as_lines(payload), _ROOM_S)


class Publisher:
    """Answers wait for a broker that is slow. For one that is away they queue, up to a limit."""

    def __init__(self, broker: Broker, device: str) -> None:
        self._broker, self._connection = broker, _Connection(broker, f"hushfleet-{device}-out")
        self._confirmed = threading.Condition()
        self._waiting, self._stalled = 0, False
        self._connection.client.on_publish = self._on_publish
        self._connection.client.loop_start()

    def __call__(self, answers: Sequence[object]) -> None:
        client = self._connection.client
        for answer in answers:
            with self._confirmed:
                if self._waiting >= MAX_WAITING_ANSWERS and not (
                    client.is_connected() and self._progress()
                ):
                    warn(f"the broker at {self._broker.address} is behind, and misses answers")
                    return
                self._waiting += 1
            client.publish(self._broker.topic, msgspec.json.encode(answer), qos=1)

    def close(self) -> None:
        with self._confirmed:
            while self._waiting and self._progress():
                pass
            if self._waiting:
                log.warning("%d local answers did not reach the broker", self._waiting)
        self._connection.close()

    def _progress(self) -> bool:
        """Wait for a confirmation, unless the last wait was in vain."""
        if not self._stalled and not self._confirmed.wait(_CONFIRM_S):
            self._stalled = True
        return not self._stalled

    def _on_publish(self, *_: object) -> None:
        with self._confirmed:
            self._waiting, self._stalled = self._waiting - 1, False
            self._confirmed.notify()


def _as_lines(payload: bytes) -> bytes:
    """A JSON object may be laid out over several lines."""
    if payload.lstrip().startswith(b"{") and b"\n" in payload:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            payload = msgspec.json.format(payload, indent=-1)
    return payload + b"\n"
