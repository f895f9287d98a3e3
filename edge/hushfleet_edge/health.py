"""How the agent tells its log, and systemd, how it is."""

import contextlib
import logging
import os
import socket
import time

REPEAT_S = 600
_PULSE_S = 5

log = logging.getLogger(__name__)
_warned = dict[str, float]()


def warn(fault: object) -> None:
    """Log a fault, and the same one again only after a while: a log wears the card too."""
    text, now = str(fault), time.monotonic()
    if now - _warned.get(text, -REPEAT_S) >= REPEAT_S:
        if len(_warned) > 100:
            _warned.clear()
        _warned[text] = now
        log.warning("%s", text)


class Watchdog:
    """systemd's notification protocol. It restarts an agent whose main loop stops beating."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._due = 0.0

    def beat(self) -> None:
        if self._address and time.monotonic() >= self._due:
            self._due = time.monotonic() + _PULSE_S
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s,
            ):
                s.sendto(b"READY=1\nWATCHDOG=1", socket.MSG_DONTWAIT, self._address)
