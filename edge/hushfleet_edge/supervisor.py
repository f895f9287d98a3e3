"""The agent's child processes: a trainer while the cloud names a job, and others for one call."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

from hushfleet.support import processes
from hushfleet.support.errors import Error

T = TypeVar("T")

RETRY_S = 20

log = logging.getLogger(__name__)


class ChildDied(Error):
    """A child process ended without an answer."""


class Supervisor:
    def __init__(self, settings_path: Path) -> None:
        self._settings_path, self._lock = settings_path, threading.Lock()
        self._wanted = self._job = 0
        self._process: BaseProcess | None = None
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
        if self._process and not self._process.is_alive():
            if code := self._process.exitcode:
                log.warning("the trainer of job %d %s", self._job, processes.ending(code))
            self._process = None

    def _stop(self) -> None:
        self._reap()
        if self._process:
            processes.stop(self._process)
            self._process = None


def in_child(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Make one call in a new process. If that dies, the future raises `ChildDied` to say how."""
    pipe, childs_end = processes.CONTEXT.Pipe()
    with childs_end:
        process = processes.spawn(_answer, childs_end)
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def ask() -> None:
        """In a thread, since large arguments wait in the pipe until the child has started."""
        try:
            with pipe:
                pipe.send((work, arguments))
                result, failure = pipe.recv()
        except (EOFError, OSError):
            process.join()
            result, failure = None, ChildDied(f"its process {processes.ending(process.exitcode)}")
        except Exception as error:  # something could not be pickled
            result, failure = None, error
        if failure is None:
            future.set_result(result)
        else:
            future.set_exception(failure)
        process.join()

    threading.Thread(target=ask, daemon=True).start()
    return future


def _answer(pipe: Connection) -> None:
    """In a child: make the call that comes down the pipe, and send its result or its exception."""
    with contextlib.suppress(EOFError, OSError):  # the agent has gone
        work, arguments = pipe.recv()
        try:
            result = work(*arguments)
        except Exception as error:
            pipe.send((None, error))
        else:
            pipe.send((result, None))


def step_back() -> None:
    """In a child: sensing comes first, both for the processor and if memory runs out."""
    os.nice(5)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _train(settings_path: Path) -> None:
    step_back()
    from hushfleet_edge.training import trainer  # torch and Flower load in the child alone

    trainer.take_part(settings_path)
