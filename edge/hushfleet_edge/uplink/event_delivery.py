"""Delivering events from the device to a webhook or a broker: in order, and at least once."""

import http.client
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from urllib.parse import urlsplit

import msgspec

from hushfleet.report import Event
from hushfleet.support.errors import Error, Unreachable
from hushfleet.support.formats import Document
from hushfleet.support.retry import Backoff
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker, EventSettings
from hushfleet_edge.uplink.outbox import Outbox

MAX_UNDELIVERED = 1000
_TIMEOUT_S = 10
_LAST_CHANCE_S = 3  # at a stop, for what still waits


class UndeliveredEvents(Document, frozen=True):
    KIND = "undelivered events"

    events: tuple[Event, ...] = ()


class EventDelivery:
    """Has a thread that sends each event until it is taken. The waiting ones outlive a restart."""

    def __init__(self, settings: EventSettings, device: str, outbox: Outbox) -> None:
        self._outbox = outbox
        self._waiting = list((outbox.load(UndeliveredEvents) or UndeliveredEvents()).events)
        self._changed = threading.Condition()
        self._closed = False
        self._broker = _BrokerTopic(settings.mqtt, device) if settings.mqtt else None
        send = self._broker.publish if self._broker else _Webhook(settings.webhook or "").post
        threading.Thread(
            target=self._run, args=[send], name="hushfleet-events", daemon=True
        ).start()

    def add(self, events: Sequence[Event]) -> None:
        with self._changed:
            self._waiting += events
            if len(self._waiting) > MAX_UNDELIVERED:
                warn(f"over {MAX_UNDELIVERED:,} events are undelivered, so the oldest are dropped")
                del self._waiting[:-MAX_UNDELIVERED]
            self._save()

    def close(self) -> None:
        with self._changed:
            # A long backlog is waited for as long as it moves.
            while self._waiting and self._changed.wait(_LAST_CHANCE_S):
                pass
            self._closed = True
            self._changed.notify_all()
        if self._broker:
            self._broker.close()

    def _run(self, send: Callable[[Event], None]) -> None:
        backoff = Backoff(first_s=1, longest_s=60)
        while event := self._next():
            try:
                send(event)
            except Error as error:
                warn(error)
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, backoff.next_pause())
                continue
            backoff.reset()
            with self._changed:
                if event in self._waiting and not self._closed:
                    self._waiting.remove(event)
                    self._save()

    def _next(self) -> Event | None:
        """Wait for an event to send. Return None once this is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return None if self._closed else self._waiting[0]

    def _save(self) -> None:
        self._outbox.save(UndeliveredEvents(tuple(self._waiting)))
        self._changed.notify_all()


class _Webhook:
    """It follows no redirect and uses no proxy, so an event goes only to the host that is named."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)

    def post(self, event: Event) -> None:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        target = url._replace(scheme="", netloc="", fragment="").geturl() or "/"
        headers = {"Content-Type": "application/json", "Idempotency-Key": event.id}
        try:
            with closing(kind(url.netloc, timeout=_TIMEOUT_S)) as connection:
                connection.request("POST", target, msgspec.json.encode(event), headers)
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise self._failure(getattr(error, "strerror", None) or error) from None
        if not 200 <= status < 300:
            raise self._failure(f"it answers with status {status}")

    def _failure(self, cause: object) -> Error:
        """The path is left out, since it often holds a secret."""
        return Unreachable(f"the webhook at {self._url.netloc} takes no events: {cause}")


class _BrokerTopic:
    def __init__(self, broker: Broker, device: str) -> None:
        from hushfleet_edge.broker import BrokerConnection  # paho loads only where it is used

        self._broker = broker
        self._connection = BrokerConnection(broker, f"hushfleet-{device}-events")
        self._connected = threading.Event()
        self._connection.on_accepted = self._connected.set
        self._connection.on_lost = self._connected.clear
        self._connection.client.loop_start()

    def publish(self, event: Event) -> None:
        if self._connected.wait(_TIMEOUT_S):
            payload = msgspec.json.encode(event)
            sent = self._connection.client.publish(self._broker.topic, payload, qos=1)
            if not sent.rc:
                sent.wait_for_publish(_TIMEOUT_S)
            if not sent.rc and sent.is_published():
                return
        raise Unreachable(f"the broker at {self._broker.address} takes no events")

    def close(self) -> None:
        self._connection.close()
