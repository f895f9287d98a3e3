"""Keeping a trainer running, in a child process, for as long as the cloud names a job."""

import logging
import threading
from pathlib import Path

from hushfleet.support import processes
from hushfleet.support.retry import Backoff
from hushfleet_edge.health import lower_priority

RETRY_S = 20  # a trainer that has died is started again within this

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings_path: Path) -> None:
        self._settings_path = settings_path
        self._lock = threading.Lock()
        self._wanted_job = 0
        self._running_job = 0
        self._process: processes.Child | None = None
        self._backoff = Backoff(first_s=RETRY_S / 2, longest_s=RETRY_S)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hushfleet-trainer", daemon=True)
        self._thread.start()

    def want(self, job: int) -> None:
        """Have a trainer run for this job. With 0, one that runs may finish, and none starts."""
        with self._lock:
            if job != self._wanted_job:
                self._backoff.reset()
            self._wanted_job = job
            self._start_if_needed()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with self._lock:
            self._stop()

    def _watch(self) -> None:
        while not self._closed.wait(self._backoff.next_pause()):
            with self._lock:
                self._start_if_needed()

    def _start_if_needed(self) -> None:
        self._reap()
        running = self._process and self._running_job == self._wanted_job
        if self._wanted_job and not running and not self._closed.is_set():
            self._stop()
            log.info("joining job %d", self._wanted_job)
            self._process = processes.spawn(_train, self._settings_path)
            self._running_job = self._wanted_job

    def _reap(self) -> None:
        """Forget a trainer that has ended by itself, and log how if it failed."""
        if self._process and self._process.exit_code is not None:
            if code := self._process.exit_code:
                log.warning("the trainer of job %d %s", self._running_job, processes.ending(code))
            self._process = None

    def _stop(self) -> None:
        self._reap()
        if self._process:
            processes.stop(self._process)
            self._process = None


def _train(settings_path: Path) -> None:
    lower_priority()
    from hushfleet_edge.training import trainer  # torch and Flower load in the child alone

    trainer.take_part(settings_path)
