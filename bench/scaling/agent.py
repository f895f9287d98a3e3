"""`edge run` through each source, and `doctor`, as rows, channels, files and the backlog grow."""

import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import tty
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import tomli_w
from paho.mqtt import client as paho

from harness import Row, main
from hushfleet.access.bundles import DeviceBundle
from hushfleet.support import files, processes
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.sealing import Place, Sealer
from hushfleet_owner import members, releases
from hushfleet_owner.folder import Owner
from scaling.costs import TIMES, Cost, command, growth

WINDOW, CHANNELS, ROWS = 100, 5, 30_000
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


def names(channels: int) -> list[str]:
    return [f"c{index}" for index in range(channels)]


def lines(rows: int, channels: int = CHANNELS) -> list[bytes]:
    """With the header."""
    values = np.random.default_rng(0).normal(size=(1000, channels)).round(3).tolist()
    some = [",".join(map(str, row)).encode() + b"\n" for row in [names(channels), *values]]
    return [some[0], *itertools.islice(itertools.cycle(some[1:]), rows)]


def release(folder: Path, channels: int) -> None:
    """In a child, since it loads torch."""
    from hushfleet.data.schema import Scaling, Schema
    from hushfleet.job import TrainedModel
    from hushfleet.ml.export import initial_weights
    from hushfleet.ml.job_file import job_config_for

    job_config = job_config_for(Schema(tuple(names(channels)), "label", ("a", "b", "c"), WINDOW))
    model = TrainedModel(
        job_config, Scaling((0,) * channels, (1,) * channels), initial_weights(job_config), ()
    )
    owner = Owner.open(folder)
    files.write(owner.model_path, model.to_bytes(), replace=True)
    releases.release(owner)


class Bench:
    def __init__(self, folder: Path, owner: Owner) -> None:
        self.folder, self.owner, self._numbers = folder, owner, itertools.count()

    def release(self, channels: int) -> None:
        processes.call(release, self.owner.path, channels).result()
        self.owner = Owner.open(self.owner.path)

    def device(self, **settings: object) -> Path:
        toml = self.folder / f"pi{next(self._numbers)}.toml"
        members.enroll(self.owner, toml.stem, "role:a", "role:b", toml.with_suffix(".bundle"))
        toml.write_text(tomli_w.dumps({"bundle": f"{toml.stem}.bundle", **settings}))
        return toml

    def stream(self, windows: int, feed: Callable[..., object] | None, **settings: object) -> Cost:
        """The agent's own process, from taking up its release to its last answer."""
        line = [sys.executable, "-m", "hushfleet_cli", "edge", "run", self.device(**settings)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with psutil.Popen(line, **pipes) as agent:
            assert any(b"using release" in logged for logged in agent.stderr)
            began = sum(agent.cpu_times()[:2])
            threading.Thread(target=feed, args=[agent.stdin], daemon=True).start()
            assert all(agent.stdout.readline() for _ in range(windows))
            seconds = sum(agent.cpu_times()[:2]) - began
            peak = Path(f"/proc/{agent.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            agent.kill()
        return Cost(seconds, int(peak) / 1e3)

    def on_disk(self, kind: str, rows: int, channels: int = CHANNELS, count: int = 1) -> Cost:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for number, text in enumerate([b"".join(lines(rows, channels))] * count):
            (folder / f"{number}.csv").write_bytes(text)
        source = {"files": [str(folder)]} if kind == "files" else {"follow": str(folder / "0.csv")}
        return self.stream(count * windows(rows), None, source=source)

    def piped(self, rows: int, channels: int = CHANNELS, **settings: object) -> Cost:
        text = b"".join(lines(rows, channels))

        def feed(pipe) -> None:
            pipe.write(text)
            pipe.flush()

        return self.stream(windows(rows), feed, source={"stdin": True}, **settings)

    def paced(self, rate: int, seconds: int = 4) -> Cost:
        def feed(pipe) -> None:
            began = time.monotonic()
            for number, line in enumerate(lines(rate * seconds)):
                time.sleep(max(0, began + number / rate - time.monotonic()))
                os.write(pipe.fileno(), line)

        return self.stream(windows(rate * seconds), feed, source={"stdin": True})

    def serial(self, rows: int) -> Cost:
        sensor, port = os.openpty()
        tty.setraw(port)
        with open(sensor, "wb", 0) as wire, open(port, "rb"):  # noqa: PTH123
            feed = lambda _: wire.writelines([b"\n", *lines(rows)])  # noqa: E731
            return self.stream(windows(rows), feed, source={"serial": {"port": os.ttyname(port)}})

    def mqtt(self, port: int, rows: int) -> Cost:
        def feed(_: object) -> None:
            client = paho.Client(paho.CallbackAPIVersion.VERSION2)
            client.connect("127.0.0.1", port)
            client.loop_start()
            for number, line in enumerate(lines(rows), 1):
                sent = client.publish(f"sensor/{rows}", line, qos=1)
                if number % 1000 == 0 or number > rows:
                    sent.wait_for_publish()
            client.disconnect()

        source = {"mqtt": {"topic": f"sensor/{rows}", "port": port}}
        return self.stream(windows(rows), feed, source=source)

    def backlog(self, records: int) -> Iterator[Cost]:
        """`doctor` beside a queue of cells, and then the run that starts and drains it."""
        (self.folder / "one.csv").write_bytes(b"".join(lines(WINDOW)))
        toml = self.device(source={"follow": "one.csv"})
        (outbox := Outbox(toml.with_suffix(".state"))).open()
        sealer = Sealer(DeviceBundle.load(toml.with_suffix(".bundle")), None, outbox.add_key)
        used = releases.in_use(self.owner)
        for number in range(records):
            outbox.add(sealer.seal_cell(used, bytes(2**15), Place(bytes(16), number), 0))
        yield command("doctor", toml)
        yield command("edge", "run", toml, "--once")


def windows(rows: int) -> int:
    return (rows - WINDOW) // (WINDOW // 2) + 1


@contextlib.contextmanager
def broker(folder: Path) -> Iterator[int]:
    port, conf = free_address().port, folder / "mosquitto.conf"
    conf.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0")
    with subprocess.Popen([MOSQUITTO, "-c", conf], stderr=subprocess.DEVNULL) as server:
        try:
            yield port
        finally:
            server.terminate()


def grown(name: str, cost: Callable[[int], Cost], usual: int) -> Iterator[Row]:
    return growth(name.format(f"{usual:,}"), cost(usual), cost(usual * TIMES))


def measure(_: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch, Machines(folder := Path(scratch)) as machines:
        owner = Owner.create(folder / "owner", free_address(), folder / "cloud.bundle")
        places = "--bundle", folder / "cloud.bundle", "--data", folder / "data", "--workers", 1
        machines.start("cloud", "cloud", "serve", *places)
        machines.wait(owner.try_to_sync, "the cloud", 120)
        bench = Bench(folder, owner)
        bench.release(CHANNELS)

        replay, follow = (functools.partial(bench.on_disk, kind) for kind in ("files", "follow"))
        record = {"folder": "kept", "channels": names(CHANNELS)}
        yield from grown("replay {} rows", replay, ROWS)
        yield from grown("replay {} files", lambda count: replay(300, count=count), 200)
        yield from grown("follow {} rows", follow, ROWS)
        yield from grown("pipe {} rows", bench.piped, ROWS)
        yield from grown("pipe 4 s at {} Hz", bench.paced, 200)
        yield from grown("record {} rows", functools.partial(bench.piped, record=record), ROWS)
        archived = functools.partial(bench.piped, archive={"max_error": 0.01})
        yield from grown("archive {} rows", archived, ROWS)
        yield from grown("serial {} rows", bench.serial, 10_000)  # the buffer holds all
        if MOSQUITTO:
            with broker(folder) as port:
                yield from grown("MQTT {} messages", functools.partial(bench.mqtt, port), 5000)
        both = zip(("doctor beside", "drain"), bench.backlog(90), bench.backlog(900), strict=True)
        for name, usual, tenfold in both:
            yield from growth(f"{name} 90 records", usual, tenfold)

        narrow = replay(ROWS), bench.piped(ROWS)
        bench.release(wide := CHANNELS * TIMES)
        yield from growth(f"replay {CHANNELS} channels", narrow[0], replay(ROWS, wide))
        yield from growth(f"pipe {CHANNELS} channels", narrow[1], bench.piped(ROWS, wide))


if __name__ == "__main__":
    from scaling import agent  # a child process cannot call into `__main__`

    main(__doc__, agent.measure)
