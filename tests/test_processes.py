"""Child processes: what they return, how they end, and what they share with their parent."""

import os
import signal
import subprocess
import sys

import pytest

from hushfleet.support import processes

pytestmark = pytest.mark.usefixtures("new_interpreters")


def script(tmp_path, code):
    path = tmp_path / "script.py"
    path.write_text(f"import os, time\nfrom hushfleet.support import processes\n{code}")
    return [sys.executable, path]


def test_a_child_returns_its_result_or_its_exception():
    assert processes.call(bytes.upper, b"a" * 2**20).result() == b"A" * 2**20
    with pytest.raises(ValueError, match="invalid literal"):
        processes.call(int, "x").result()


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        ((signal.raise_signal, signal.SIGKILL), "was killed by SIGKILL"),
        ((signal.raise_signal, signal.SIGRTMIN + 1), f"by signal {signal.SIGRTMIN + 1}"),
        ((os._exit, 3), "exited with code 3"),
    ],
)
def test_a_child_that_dies_says_how(call, ending):
    with pytest.raises(processes.ChildDied, match=ending):
        processes.call(*call).result()


def test_a_worker_outlasts_an_exception_and_ctrl_c():
    with processes.Child() as child:
        assert isinstance(child.submit(int, "x").exception(), ValueError)
        os.kill(child.pid, signal.SIGINT)
        assert child.submit(os.getpid).result() == child.pid
    assert child.exit_code == 0


def test_a_program_that_raises_prints_why_and_fails(capfd):
    assert processes.spawn(int, "1").wait() == 0
    assert processes.spawn(int, "x").wait() == 1
    assert "invalid literal" in capfd.readouterr().err


def test_a_child_finds_the_modules_that_its_parent_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert processes.call(eval, "__import__('sys').path").result() == sys.path


def test_a_child_neither_runs_its_parents_script_nor_reads_its_input(tmp_path):
    code = "print('once', flush=True)\nprint(processes.call(os.read, 0, 9).result(), input())"
    printed = subprocess.check_output(script(tmp_path, code), input="mine\n", text=True)
    assert printed == "once\nb'' mine\n"


def test_a_busy_child_ends_with_its_killed_parent(tmp_path):
    busy = "print('busy', flush=True); import time; time.sleep(600)"
    command = script(tmp_path, f"processes.spawn(exec, {busy!r}).wait()")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        parent.communicate(timeout=60)  # the output ends only when the child has closed it too
