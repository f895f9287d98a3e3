"""The time, as a value that is passed in, so that a test can choose what time it is."""

import time


class Clock:
    """This machine's clocks. Code that depends on the time takes one, and reads no other."""

    def now(self) -> float:
        """Return the seconds since 1970. This can jump, as when a Pi first reaches NTP."""
        return time.time()

    def monotonic(self) -> float:
        """Return seconds that never jump, for measuring how long something has taken."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK = Clock()
