"""How the agent tells its log, and the operating system, how it is."""

import contextlib
import logging
import os
import socket
from pathlib import Path

from hushfleet.support.clock import SYSTEM_CLOCK, Clock

_REPEAT_S = 600
_REMEMBERED_WARNINGS = 100
_PULSE_S = 5

log = logging.getLogger(__name__)
_last_warned = dict[str, float]()


def warn(fault: object) -> None:
    """Log a fault, unless it was logged in the last ten minutes. Logging wears an SD card too."""
    text = str(fault)
    now = SYSTEM_CLOCK.monotonic()
    if now - _last_warned.get(text, -_REPEAT_S) >= _REPEAT_S:
        if len(_last_warned) > _REMEMBERED_WARNINGS:
            _last_warned.clear()
        _last_warned[text] = now
        log.warning("%s", text)


def lower_priority() -> None:
    """In a child process: let sensing have the processor first, and be killed first for memory."""
    os.nice(5)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


class Watchdog:
    """systemd's notification protocol. systemd restarts an agent that stops calling `beat`."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._clock = clock
        self._due = 0.0

    def beat(self) -> None:
        now = self._clock.monotonic()
        if self._address and now >= self._due:
            self._due = now + _PULSE_S
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
            ):
                systemd.sendto(b"READY=1\nWATCHDOG=1", socket.MSG_DONTWAIT, self._address)
