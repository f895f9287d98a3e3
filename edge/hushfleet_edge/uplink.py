"""Delivering the outbox. A record leaves it only once the cloud has made it durable."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import grpc

from hushfleet.access.bundles import Credentials
from hushfleet.errors import Error, UnknownKey
from hushfleet.link import CALL_TIMEOUT_S, KEY_CHUNK_BYTES, Link
from hushfleet_edge.outbox import Outbox, Queued
from hushfleet_protos.devices_pb2 import KeyPart, Record

KEY_TIMEOUT_S = 3600
MAX_BACKOFF_S = 60
_POLL_S = 0.1

log = logging.getLogger(__name__)


def keep_connected(
    credentials: Callable[[], Credentials], work: Callable[[Link], None]
) -> NoReturn:
    """Run `work` for ever, with backoff and jitter between failures."""
    backoff = 0.5
    while True:
        began = time.monotonic()
        try:
            with Link(credentials()) as cloud:
                work(cloud)
        except Error as error:
            log.warning("%s", error)
        lasted = time.monotonic() - began > MAX_BACKOFF_S
        backoff = 0.5 if lasted else min(2 * backoff, MAX_BACKOFF_S)
        time.sleep(random.uniform(backoff / 2, backoff))


def deliver(outbox: Outbox, cloud: Link) -> NoReturn:
    while True:
        if record := outbox.oldest():
            send(outbox, cloud, record)
        else:
            time.sleep(_POLL_S)


def send(outbox: Outbox, cloud: Link, record: Queued) -> None:
    message = Record(header=record.header, body=record.body)
    try:
        cloud.devices.Submit(message, timeout=CALL_TIMEOUT_S)
    except grpc.RpcError as error:
        if not isinstance(cloud.translate(error), UnknownKey):
            raise
        cloud.devices.PutKey(_parts(*outbox.key(record.key_id)), timeout=KEY_TIMEOUT_S)
        cloud.devices.Submit(message, timeout=CALL_TIMEOUT_S)
    outbox.remove(record)


def _parts(note: bytes, evaluation: bytes) -> Iterator[KeyPart]:
    yield KeyPart(note=note)
    for start in range(0, len(evaluation), KEY_CHUNK_BYTES):
        yield KeyPart(evaluation_keys=evaluation[start : start + KEY_CHUNK_BYTES])
