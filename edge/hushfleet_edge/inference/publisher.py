"""Publishing local answers to an MQTT broker, at QoS 1."""

import logging
import threading
from collections.abc import Sequence

import msgspec

from hushfleet_edge.broker import BrokerConnection
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker

MAX_WAITING_ANSWERS = 5000
_CONFIRM_TIMEOUT_S = 5  # after this long without a confirmation, nothing waits for the broker

log = logging.getLogger(__name__)


class Publisher:
    """Waits for a broker that is slow. For one that is away, it keeps answers up to a limit."""

    def __init__(self, broker: Broker, device: str) -> None:
        self._broker = broker
        self._confirmation = threading.Condition()
        self._unconfirmed = 0
        self._stalled = False  # whether the last wait for a confirmation was in vain
        self._connection = BrokerConnection(broker, f"hushfleet-{device}-out")
        self._connection.client.on_publish = self._on_publish
        self._connection.client.loop_start()

    def __call__(self, answers: Sequence[object]) -> None:
        client = self._connection.client
        for answer in answers:
            with self._confirmation:
                full = self._unconfirmed >= MAX_WAITING_ANSWERS
                if full and not (client.is_connected() and self._await_confirmation()):
                    warn(f"the broker at {self._broker.address} is behind, and misses answers")
                    return
                self._unconfirmed += 1
            client.publish(self._broker.topic, msgspec.json.encode(answer), qos=1)

    def close(self) -> None:
        with self._confirmation:
            while self._unconfirmed and self._await_confirmation():
                pass
            if self._unconfirmed:
                log.warning("%d local answers did not reach the broker", self._unconfirmed)
        self._connection.close()

    def _await_confirmation(self) -> bool:
        """Return whether one came. Once the broker has stalled, this returns at once."""
        if not self._stalled and not self._confirmation.wait(_CONFIRM_TIMEOUT_S):
            self._stalled = True
        return not self._stalled

    def _on_publish(self, *_: object) -> None:
        with self._confirmation:
            self._unconfirmed -= 1
            self._stalled = False
            self._confirmation.notify()
