"""Python processes that start in milliseconds, as forks of one that has loaded the libraries.

The tests start hundreds of clouds, agents, trainers and commands, which would otherwise spend a
third of all the time on imports. A fork is still a process of its own, with its caller's folder,
environment and descriptors. But it is not its caller's child, and it imports little afresh. A test
that depends on either takes the `new_interpreters` fixture.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from multiprocessing import reduction
from multiprocessing.connection import Client, Connection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from hushfleet.support import processes

PRELOADED = (
    "hushfleet_cli.main",
    "hushfleet_cli.demo.machines",
    "hushfleet_cloud.server",
    "hushfleet_cloud.inference.worker",
    "hushfleet_edge.daemon",
    "hushfleet_edge.training.trainer",
    "hushfleet_owner.fleet",
    "hushfleet_owner.training",
    "hushfleet_owner.tuned_plan",
    "hushfleet_reader.reader",
    "hushfleet.federation.local_trainer",
    "hushfleet.ml.dp_sgd",
    "hushfleet.ml.export",
    "alembic.command",
    "joblib",
)

server = None  # its address. With none, each process is a new interpreter.


@contextlib.contextmanager
def serving():
    """Run a fork server. It also ends if this process is killed, since its input then closes."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/forks", family=socket.AF_UNIX) as listener,
    ):
        command = sys.executable, __file__, str(listener.fileno())
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]) as child,
            _forking_at(listener.getsockname()),
        ):
            listener.close()  # so that a server that has died refuses, and does not hang
            yield
            child.kill()


def popen(command, **options):
    """Start `python -c` or `python -m`, as a fork if there is a server."""
    return (Fork if server else subprocess.Popen)(command, **options)


@contextlib.contextmanager
def _forking_at(address):
    """Send `popen` to a server, and the product's own child processes through `popen`."""
    global server
    server = address
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    with mock.patch.object(processes, "subprocess", forking):
        yield
    server = None


class Fork:
    """As much of `subprocess.Popen` as the product and the tests use."""

    def __init__(self, command, stdin, stdout=None, stderr=None, cwd=".", env=None, pass_fds=()):
        assert (command[0], stdin) == (sys.executable, subprocess.DEVNULL)
        self._command, self._exit_code = command, Future()
        passed = {1: stdout.fileno() if stdout else 1, 2: stderr.fileno() if stderr else 2}
        passed |= {number: number for number in pass_fds}
        connection = Client(server)
        connection.send((command[1:], Path(cwd).absolute(), dict(env or os.environ), list(passed)))
        for descriptor in passed.values():
            reduction.send_handle(connection, descriptor, None)
        self.pid = connection.recv()
        threading.Thread(target=self._await_exit, args=[connection], daemon=True).start()

    def poll(self):
        return self._exit_code.result() if self._exit_code.done() else None

    def wait(self, timeout=None):
        try:
            return self._exit_code.result(timeout)
        except TimeoutError:
            raise subprocess.TimeoutExpired(self._command, timeout) from None

    def terminate(self):
        self._send_signal(signal.SIGTERM)

    def kill(self):
        self._send_signal(signal.SIGKILL)

    def _send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _await_exit(self, connection):
        with connection:
            self._exit_code.set_result(connection.recv())


# The rest runs in the server and its forks.


def _next_caller(listener):
    """Fork for each caller. It returns only in those forks."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they are reaped
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as caller:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return Connection(caller.detach())
    sys.exit()


def _fork_and_report(caller, descriptors):
    """Return in a new fork. This process stays to tell the caller that one's id and exit code."""
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):  # the caller has gone
            caller.send(pid)
            caller.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    caller.close()


def _clear_of(numbers, descriptor):
    """Move a descriptor above the numbers that the fork's own are to have."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1)
    os.close(descriptor)
    return moved


def _run_for(caller):
    (how, what, *arguments), folder, environment, numbers = caller.recv()
    passed = {number: _clear_of(numbers, reduction.recv_handle(caller)) for number in numbers}
    passed[0] = _clear_of(numbers, os.open(os.devnull, os.O_RDONLY))
    _fork_and_report(caller, passed.values())

    for number, descriptor in passed.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    tempfile.tempdir = None
    sys.path[0], sys.argv[:] = str(folder), [how, *arguments]
    with _exiting_quickly():
        if how == "-m":
            runpy.run_module(what, run_name="__main__")
        else:
            exec(what, {})


@contextlib.contextmanager
def _exiting_quickly():
    """Exit as Python does, but before it tears down every library, which takes half a second."""
    exit_code = 1

    @atexit.register  # before the program's own, so it runs after them
    def leave():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)

    try:
        yield
        exit_code = 0
    except SystemExit as leaving:
        exit_code = 1 if isinstance(leaving.code, str) else leaving.code or 0
        raise


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    importlib.import_module("numba").njit(lambda: 0)()  # its first call loads the rest of it
    gc.freeze()  # or each fork's first collections would copy all of its memory
    listening = socket.socket(fileno=int(sys.argv[1]))
    with _forking_at(listening.getsockname()):
        _run_for(_next_caller(listening))
