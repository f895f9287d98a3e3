"""A thread that keeps one piece of work connected to the cloud."""

import logging
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from cryptography import x509

from hushfleet.access.bundles import Credentials
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import Error, InputError, Unreachable
from hushfleet.support.retry import Backoff
from hushfleet.transport import Link, Transport, mutual_tls
from hushfleet_edge.health import warn

MAX_BACKOFF_S = 60
LASTING_S = 10  # a link that held this long is worth making again at once
_EARLIEST = datetime(2026, 1, 1, tzinfo=UTC)  # a clock that says less has not been set

log = logging.getLogger(__name__)


class CloudConnection:
    """Runs `work` on a new link each time that it ends or fails, until `stopped` is set.

    Each link asks for the credentials again, since the owner may have renewed them.
    """

    def __init__(
        self,
        work: Callable[[Link], None],
        credentials: Callable[[], Credentials],
        stopped: threading.Event,
        *,
        clock: Clock = SYSTEM_CLOCK,
        transport: Transport = mutual_tls,
    ) -> None:
        self._work = work
        self._credentials = credentials
        self._stopped = stopped
        self._clock = clock
        self._transport = transport
        self._link: Link | None = None
        self._thread = threading.Thread(target=self._run, name="hushfleet-uplink", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Set `stopped`, cancel the call in progress, and wait for the thread to end."""
        self._stopped.set()
        if self._link:
            self._link.close()
        self._thread.join()

    def _run(self) -> None:
        backoff = Backoff(first_s=0.5, longest_s=MAX_BACKOFF_S)
        while not self._stopped.is_set():
            began = self._clock.monotonic()
            try:
                with Link(self._credentials(), self._transport) as self._link:
                    if not self._stopped.is_set():  # or `close` may have missed this link
                        self._work(self._link)
            except Exception as error:
                if not self._stopped.is_set():
                    self._log_failure(error)
            if self._clock.monotonic() - began > LASTING_S:
                backoff.reset()
            self._stopped.wait(backoff.next_pause())

    def _log_failure(self, error: Exception) -> None:
        if isinstance(error, Unreachable):
            # TLS fails alike for a wrong clock, an old certificate and an absent cloud.
            warn(clock_fault(self._credentials(), self._clock) or error)
        elif isinstance(error, Error):
            warn(error)
        else:
            log.error("the connection failed unexpectedly", exc_info=error)


def clock_fault(credentials: Credentials | None, clock: Clock = SYSTEM_CLOCK) -> Error | None:
    """Return the reason why TLS must fail at this time, or None if the time is no obstacle."""
    now = datetime.fromtimestamp(clock.now(), UTC)
    start, end = _EARLIEST, None
    if credentials:
        certificate = x509.load_pem_x509_certificate(credentials.certificate)
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start:
        return InputError(
            f"the clock says {now:%Y-%m-%d}, and it is after {start:%Y-%m-%d}",
            "Set it with `sudo timedatectl set-ntp true`, and let NTP (UDP port 123) through.",
        )
    if end and now > end:
        return InputError(
            f"the certificate expired on {end:%Y-%m-%d}, and the clock says {now:%Y-%m-%d}",
            "If the clock is right, have the owner run `hushfleet renew --carry DIR`.",
        )
    return None
