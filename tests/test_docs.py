"""The docs' examples, run as they are written."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hushfleet as hf
from hushfleet_cli.demo.machines import free_address
from hushfleet_cli.main import hushfleet
from support import ROOT, write_site

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# A person at a keyboard is slower than the machines that they start.
PAUSES = {
    "cloud serve": "until hushfleet status; do sleep 0.2; done",
    "--once": "while hushfleet status --json | grep -q '\"waiting\":[1-9]'; do sleep 0.2; done",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_tutorial(tmp_path):
    for seed in range(1, 5):
        write_site(tmp_path / "recordings" / f"home-{seed}", seed)
    script = "".join(
        block + "".join(f"{pause}\n" for cue, pause in PAUSES.items() if cue in block)
        for block in blocks(ROOT / "docs/tutorial.md", "sh")
    ).replace("127.0.0.1:7450", str(free_address()))
    with (tmp_path / "transcript").open("w") as transcript:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": SEARCH_PATH},
            stdout=transcript,
            stderr=transcript,
            start_new_session=True,
        )
    try:
        code = shell.wait(300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "transcript").read_text()
    assert code == 0, printed
    assert "Traceback" not in printed
    assert re.search(r"home-4 +40 .* UTC +1 +(rest|walk|run) ", printed)
    assert "access to home-4 is denied" in printed


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    code = "\n".join(blocks(page, "python")).replace("127.0.0.1:7450", str(free_address()))
    (script := tmp_path / "example.py").write_text(code)
    environment = os.environ | {"PATH": SEARCH_PATH}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_the_reference_has_every_command_and_name():
    text = (ROOT / "docs/reference.md").read_text()
    groups = {"": hushfleet} | {
        f"{n} ": c for n, c in hushfleet.commands.items() if hasattr(c, "commands")
    }
    commands = [prefix + name for prefix, group in groups.items() for name in group.commands]
    names = [f"`{command}" for command in commands] + [f"`hf.{name}" for name in hf.__all__]
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_examples_exist_and_take_their_options(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for call in re.findall(r"(?<!-[ou] )\bhushfleet ([^|&#;]+)", line):
            command, words = hushfleet, call.split()
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {flag for p in command.params for flag in p.opts + p.secondary_opts}
            assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_security_page_cites_tests_that_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = set(re.findall(r"^def test_(\w+)\(", sources, re.MULTILINE))
    page = (ROOT / "docs/security.md").read_text()
    tables = re.findall(r"\| Shown by \|\n.*\n((?:\|.*\n)+)", page)
    cells = [row.split("|")[-2] for table in tables for row in table.splitlines()]
    in_tables = [name.strip("` ") for cell in cells for name in cell.split(",")]
    in_prose = re.findall(r"`([a-z0-9]+(?:_[a-z0-9]+){2,})`", page)
    assert len(in_tables) > 20
    assert [name for name in in_tables + in_prose if name not in defined] == []
