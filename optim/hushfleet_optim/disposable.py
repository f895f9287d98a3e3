"""Work that runs in a process of its own, since SEAL never returns a parameter set's memory."""

import os
import subprocess
import sys

from hushfleet.support import processes
from hushfleet.support.errors import Error

# The cloud's workers have one thread each, and idle BLAS threads would count as processor time.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Crashed(Error):
    """The process ended without an answer."""


def run(module: str, question: bytes = b"") -> bytes:
    """Run a module as a program, from standard input to standard output.

    Not `multiprocessing`, which would run the caller's script again and import torch with it.
    """
    environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", module]
    done = subprocess.run(command, input=question, capture_output=True, env=environment)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Crashed(
            f"a measuring process failed: {said or f'it {processes.ending(done.returncode)}'}",
            "Check that the machine has memory to spare.",
        )
    return done.stdout
