"""Keeping a trainer running, in a child process, for as long as the cloud names a job."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from hushfleet.support import processes

RETRY_S = 20

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings_path: Path) -> None:
        self._settings_path, self._lock = settings_path, threading.Lock()
        self._wanted = self._job = 0
        self._process: processes.Child | None = None
        self._closed = False
        threading.Thread(target=self._watch, daemon=True).start()

    def want(self, job: int) -> None:
        """With 0 the process is left to finish by itself, but is not started again."""
        with self._lock:
            self._wanted = job
            self._ensure()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _watch(self) -> None:
        while not self._closed:
            time.sleep(RETRY_S)
            with self._lock:
                self._ensure()

    def _ensure(self) -> None:
        self._reap()
        if self._wanted and not self._closed and not (self._process and self._job == self._wanted):
            self._stop()
            log.info("joining job %d", self._wanted)
            self._job, self._process = self._wanted, processes.spawn(_train, self._settings_path)

    def _reap(self) -> None:
        """Forget a trainer that has ended by itself, and log how if it failed."""
        if self._process and self._process.exit_code is not None:
            if code := self._process.exit_code:
                log.warning("the trainer of job %d %s", self._job, processes.ending(code))
            self._process = None

    def _stop(self) -> None:
        self._reap()
        if self._process:
            processes.stop(self._process)
            self._process = None


def step_back() -> None:
    """In a child: sensing comes first, both for the processor and if memory runs out."""
    os.nice(5)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _train(settings_path: Path) -> None:
    step_back()
    from hushfleet_edge.training import trainer  # torch and Flower load in the child alone

    trainer.take_part(settings_path)
