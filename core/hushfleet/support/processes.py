"""Child processes that never outlive their parent, even one that is killed."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

# Not fork: gRPC's threads do not survive it.
CONTEXT = multiprocessing.get_context("spawn")

_USUAL_CAUSES = {
    "SIGILL": " (an instruction that this processor lacks)",
    "SIGKILL": " (often for want of memory)",
}


def follow_parent() -> None:
    """In a child: leave Ctrl-C to the parent, and exit when the parent does."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def spawn(target: Callable[..., object], *args: object) -> BaseProcess:
    process = CONTEXT.Process(target=_run, args=(target, *args))
    process.start()
    return process


def stop(*processes: BaseProcess, patience_s: float = 10) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(patience_s)
        process.kill()
        process.join()


def ending(exit_code: int | None) -> str:
    """Say how a process ended, as in "was killed by SIGILL". A negative code is a signal."""
    if exit_code is None:
        return "ended for an unknown reason"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    return f"was killed by {name}{_USUAL_CAUSES.get(name, '')}"


def _run(target: Callable[..., object], *args: object) -> None:
    follow_parent()
    target(*args)
