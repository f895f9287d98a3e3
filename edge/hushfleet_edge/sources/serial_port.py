"""Readings from a serial port, which may be unplugged and plugged in again."""

import logging
import termios
import threading
from collections import Counter
from collections.abc import Iterator

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet.support.retry import Backoff
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Serial
from hushfleet_edge.sources.live import CHUNK_BYTES, BoundedBuffer, LiveSource
from hushfleet_edge.sources.readings import Origin

log = logging.getLogger(__name__)


def open_serial(settings: Serial, counts: Counter[str], clock: Clock) -> LiveSource:
    buffer = BoundedBuffer(clock)
    threading.Thread(target=_receive, args=[settings, buffer, clock], daemon=True).start()
    return LiveSource(Origin(str(settings.port), real_time=True), buffer, counts)


def _receive(settings: Serial, buffer: BoundedBuffer, clock: Clock) -> None:
    backoff = Backoff(first_s=0.5, longest_s=1)  # short, since a closed port loses readings
    while True:
        try:
            for lines in _whole_lines(settings):
                buffer.put(lines)
                backoff.reset()
        except (OSError, ValueError, termios.error) as error:
            hint = "Check the cable, and that the agent's user is in the group dialout."
            warn(InputError(f"cannot read {settings.port}: {error}", hint))
            buffer.mark_loss()
            clock.sleep(backoff.next_pause())


def _whole_lines(settings: Serial) -> Iterator[bytes]:
    """Open the port, and yield its lines as they end, until it fails."""
    import serial

    with serial.Serial(str(settings.port), settings.baud, timeout=0.05) as port:
        # A sensor that is already talking is in the middle of a line, which is left out.
        mid_line = port.read(1) not in (b"", b"\n", b"\r")
        port.timeout = None
        log.info("listening to %s", settings.port)
        unfinished = b""
        while True:
            data = (unfinished + port.read(port.in_waiting or 1)).replace(b"\r", b"\n")
            end = data.rfind(b"\n") + 1
            unfinished = data[end : end + CHUNK_BYTES]
            if end:
                start = data.find(b"\n") + 1 if mid_line else 0
                mid_line = False
                yield data[start:end]
