"""Passing local answers to an output that may block, such as a pipe that nobody reads."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from hushfleet_edge.health import warn
from hushfleet_edge.inference.predictor import LocalAnswer

MAX_WAITING_ANSWERS = 20_000
_STALL_S = 2  # after this long without progress, the agent no longer waits for the output

log = logging.getLogger(__name__)


class Printer:
    """Calls `write` in a thread of its own. It waits for a slow output, but not a blocked one."""

    def __init__(self, write: Callable[[list[LocalAnswer]], None]) -> None:
        self._write = write
        self._changed = threading.Condition()
        self._waiting = deque[LocalAnswer]()
        self._unwritten = 0  # those that wait, and those being written
        self._stalled = False
        self._closed_output: BrokenPipeError | None = None
        threading.Thread(target=self._run, name="hushfleet-output", daemon=True).start()

    def __call__(self, answers: list[LocalAnswer]) -> None:
        if not answers:
            return
        with self._changed:
            while self._unwritten >= MAX_WAITING_ANSWERS:
                if not self._await_progress():
                    warn("nothing reads the local answers, so new ones are left out of the output")
                    return
            self._raise_if_closed()
            self._waiting += answers
            self._unwritten += len(answers)
            self._changed.notify_all()

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Wait until all is written, or until the output is blocked and `give_up` says so."""
        with self._changed:
            while self._unwritten:
                self._stalled = False
                if not self._await_progress() and give_up():
                    log.warning("%d local answers were not read", self._unwritten)
                    return
            self._raise_if_closed()

    def _raise_if_closed(self) -> None:
        if self._closed_output:
            raise self._closed_output

    def _await_progress(self) -> bool:
        if not self._stalled and not self._changed.wait(_STALL_S):
            self._stalled = True
        return not self._stalled

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                answers = [self._waiting.popleft() for _ in range(min(len(self._waiting), 256))]
            try:
                self._write(answers)
            except BrokenPipeError as error:
                self._closed_output = error
            except OSError as error:
                warn(f"cannot write local answers: {error.strerror}")
            with self._changed:
                self._unwritten -= len(answers)
                self._stalled = False
                self._changed.notify_all()
