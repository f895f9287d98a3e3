"""A stock Flower SuperLink and its SuperNodes, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import tomli_w

from hushfleet_cli.demo.machines import free_address


def run(
    folder: Path,
    components: dict[str, str],
    run_config: dict[str, str],
    node_configs: Sequence[str],
    done: Callable[[], object],
    timeout_s: float = 900,
) -> None:
    """Run the app whose code, if any, is in `folder/app`, until `done`."""
    link, home, app = free_address(), folder / "home", folder / "app"
    flower = {"publisher": "hushfleet", "components": components, "config": run_config}
    project = {"project": {"name": "fleet", "version": "1.0.0"}, "tool": {"flwr": {"app": flower}}}
    here = {"superlink": {"default": "here", "here": {"address": str(link), "insecure": True}}}
    for path, table in ((app / "pyproject.toml", project), (home / "config.toml", here)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tomli_w.dumps(table))

    with contextlib.ExitStack() as stack:

        def start(name: str, *command: object) -> subprocess.Popen[bytes]:
            environment = os.environ | {
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "FLWR_HOME": str(folder / name),
                "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            }
            log = stack.enter_context((folder / f"{name}.log").open("wb"))
            process = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(_end, process)
            return process

        def wait(ready: Callable[[], object]) -> None:
            while not ready():
                if time.monotonic() > deadline or any(process.poll() for process in running):
                    logs = (f"{p.name}:\n{p.read_text()[-2000:]}" for p in folder.glob("*.log"))
                    raise RuntimeError("\n".join(logs))
                time.sleep(0.2)

        deadline, loopback = time.monotonic() + timeout_s, ("--insecure", "--host", link.host)
        running = [start("link", "flower-superlink", *loopback, "--port", link.port)]
        wait(lambda: _listens(link.host, link.port))
        for index, config in enumerate(node_configs):
            options = "--port", free_address().port, "--superlink", link, "--node-config", config
            running.append(start(f"node{index}", "flower-supernode", *loopback, *options))
        running.append(start(home.name, "flwr", "run", app, "here"))
        wait(done)


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
