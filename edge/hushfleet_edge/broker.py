"""A connection to an MQTT 3.1.1 broker, for the source of readings and the publisher of answers."""

import contextlib
import math
import queue
import ssl
import sys
from collections.abc import Callable
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from hushfleet.support.errors import InputError
from hushfleet.support.retry import Backoff
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker


class BrokerConnection:
    """A paho client that reconnects by itself, and explains why a connection fails.

    Set the hooks, and then call `client.loop_start()`. paho's thread calls them.
    """

    def __init__(self, broker: Broker, client_id: str, *, keep_session: bool = False) -> None:
        self.on_accepted: Callable[[], object] = lambda: None
        self.on_lost: Callable[[], object] = lambda: None
        self.on_failure: Callable[[InputError], object] = warn
        self._broker = broker
        self._answered = False  # whether the broker has replied on this connection
        self._backoff = Backoff(first_s=1, longest_s=30)

        client = paho.Client(CallbackAPIVersion.VERSION2, client_id, clean_session=not keep_session)
        client.username_pw_set(broker.username, broker.password)
        if broker.secure:
            try:
                client.tls_set(str(broker.authority) if broker.authority else None)
            except OSError as error:
                hint = "`authority` is the certificate of the broker's CA, in PEM."
                raise InputError(f"cannot use {broker.authority}: {error.strerror}", hint) from None
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.connect_async(broker.host, broker.address.port)
        self.client = client

    def close(self) -> None:
        connected = self.client.is_connected()
        self.client.disconnect()
        if connected:  # otherwise the thread may be in a long attempt, and has nothing to finish
            self.client.loop_stop()

    def _on_connect(
        self, _client: paho.Client, _data: None, _flags: Any, reason: ReasonCode, *_: Any
    ) -> None:
        self._answered = True
        if reason.is_failure:
            self._fail(f"refuses the agent: {reason}", "Check the username and password.")
        else:
            self._backoff.reset()
            self.on_accepted()

    def _on_connect_fail(self, *_: object) -> None:
        error = sys.exception()  # paho calls this while it handles the error
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "Set `authority` to its CA's file, and `host` to a name in its certificate."
            self._fail(f"is not trusted: {error.verify_message.rstrip('.')}", hint)
        else:
            self._fail_unanswered(getattr(error, "strerror", None) or error)
        self._back_off()

    def _on_disconnect(self, *_: object) -> None:
        if not self._answered:
            self._fail_unanswered("it closed the connection")
        self._answered = False
        self._back_off()
        self.on_lost()

    def _back_off(self) -> None:
        """Tell paho how long to wait before its next attempt. It counts in whole seconds."""
        pause = math.ceil(self._backoff.next_pause())
        self.client.reconnect_delay_set(min_delay=pause, max_delay=pause)

    def _fail_unanswered(self, cause: object) -> None:
        hint = f"Check that it runs there, {'with' if self._broker.secure else 'without'} TLS."
        self._fail(f"does not answer ({cause})", hint)

    def _fail(self, fault: str, hint: str) -> None:
        self.on_failure(InputError(f"the broker at {self._broker.address} {fault}", hint))


def probe(broker: Broker, timeout_s: float = 10) -> str:
    """Log in and describe the broker, or raise. This leaves the agent's own session alone."""
    outcomes = queue.SimpleQueue[InputError | None]()
    connection = BrokerConnection(broker, "hushfleet-doctor")
    connection.on_accepted = lambda: outcomes.put(None)
    connection.on_failure = outcomes.put
    with contextlib.closing(connection):
        connection.client.loop_start()
        try:
            fault = outcomes.get(timeout=timeout_s)
        except queue.Empty:
            fault = InputError(f"the broker at {broker.address} is silent", "Check host and port.")
    if fault:
        raise fault
    return f"{broker.topic or 'the broker'} at {broker.address}"
