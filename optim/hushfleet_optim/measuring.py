"""Each measurement runs in a new process, since SEAL never returns a parameter set's memory."""

from collections.abc import Callable
from typing import TypeVar

from hushfleet.support import processes
from hushfleet.support.errors import Error

T = TypeVar("T")

# The cloud's workers have one thread each, and idle BLAS threads would count as processor time.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def on_one_thread(measure: Callable[..., T], *arguments: object) -> T:
    """Take a measurement in a child process that computes on one thread, and return it."""
    try:
        return processes.call(measure, *arguments, environment=_ONE_THREAD).result()
    except Exception as error:
        raise Error(
            f"a measuring process failed: {str(error) or type(error).__name__}",
            "Check that the machine has memory to spare.",
        ) from error
