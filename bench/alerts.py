"""Alerts, through `train`, `edge run`, the cloud and `read`: how right, how soon, how costly."""

import contextlib
import json
import queue
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path

from harness import Row, at_least, at_most, main
from rig import Fleet

# isort: split
import numpy as np
import polars as pl
import tomli_w
from msgspec.structs import replace
from sklearn.metrics import f1_score, roc_auc_score

from hushfleet.access.bundles import Address
from hushfleet.data.tables import find_tables, read_table
from hushfleet_owner.folder import Owner
from support import hushfleet

HUSHFLEET = sys.executable, "-m", "hushfleet_cli"
BASELINE_ROWS, WINDOW, MONTH_S = 400, 16, 30 * 86_400
WATCHED_S, REPORT_S, FAULT_EVERY_S = 200, 10, 67
# Quality's tolerances are counted from the data, and owe nothing to how long the model trains.
BRIEFLY = {"rounds": 1, "steps": 2}


def train(fleet, sites, job):
    reader = fleet.grant("reader", "role:physio", "site:test")
    for number, site in enumerate(sites):
        fleet.enroll(name := f"site{number}", training={"data": str(site)})
        fleet.start(name, "edge", "run", fleet.folder / f"{name}.toml")
    (fleet.folder / "job.toml").write_text(tomli_w.dumps(job))
    hushfleet("train", "job.toml", cwd=fleet.folder)
    for number in range(len(sites)):
        fleet.stop(f"site{number}")
    hushfleet("release", cwd=fleet.folder)
    fleet.owner = Owner.open(fleet.owner.path)  # as the commands have left it
    return reader


def replayed(fleet, reader, name, files, **settings):
    source = {"files": list(map(str, files))}
    fleet.enroll(name, source=source, uplink={"latents": False}, **settings)
    fleet.replay(name)
    return reader.answers(name).sort("window")


def skab(data, fleet):
    """Three devices train on the runs' normal starts. Then each run has a device of its own."""
    tables = [table for table in map(read_table, find_tables(data)) if "anomaly" in table]
    channels = tables[0].frame.columns[1:9]
    for number, table in enumerate(tables):
        (site := fleet.folder / f"normal{number % 3}").mkdir(exist_ok=True)
        table.frame[:BASELINE_ROWS].write_parquet(site / f"{number}.parquet")
    job = {"data": {"channels": channels, "window": WINDOW}}
    reader = train(fleet, sorted(fleet.folder.glob("normal?")), job)

    runs = []
    for number, table in enumerate(tables):
        anomaly = {"baseline_rows": BASELINE_ROWS}
        read = replayed(fleet, reader, f"run{number}", [table.path], anomaly=anomaly)
        # Each row after the baseline takes the first window that ends at it or later.
        times, truth = table.times()[BASELINE_ROWS:], table.numbers(["anomaly"])[BASELINE_ROWS:, 0]
        windows = read["time"].dt.epoch("us").to_numpy().searchsorted(times).clip(max=len(read) - 1)
        runs.append(read[windows].with_columns(truth=truth > 0))
    for name, chosen in (("all runs", runs), ("held-out runs", runs[1::2])):
        rows = pl.concat(chosen)
        yield at_least(f"SKAB, {name}: F1", f1_score(rows["truth"], rows["alert"]), 0.83)
        normal = rows.filter(~pl.col("truth"))
        yield at_most(f"SKAB, {name}: false alarms", normal["alert"].mean(), 0.15)
        yield Row(f"SKAB, {name}: the score's AUC", roc_auc_score(rows["truth"], rows["anomaly"]))
    healthy = pl.concat(runs).filter(~pl.col("truth"))
    yield at_most("SKAB: normal rows given a fault", (healthy["quality"] != "ok").mean(), 0.005)
    for rows in (BASELINE_ROWS, 4096):
        files, anomaly = [data / "anomaly-free"], {"baseline_rows": rows}
        read = replayed(fleet, reader, f"free{rows}", files, anomaly=anomaly)[rows * 2 // WINDOW :]
        yield Row(f"SKAB's long normal run, after {rows} rows: alerts", read["alert"].mean())
    yield from watched(fleet, tables[0].frame.select(channels)[:BASELINE_ROWS])


def counted(cloud, counts):
    """Carry connections to the cloud on loopback, and add up what passes in either direction."""
    listener = socket.create_server(("127.0.0.1", 0))

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                counts.append(len(data))
                sink.sendall(data)

    def accept():
        while near := listener.accept()[0]:
            far = socket.create_connection((cloud.host, cloud.port))
            for ends in ((near, far), (far, near)):
                threading.Thread(target=carry, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return Address(*listener.getsockname())


def watched(fleet, normal):
    """A pump on a pipe, at 1 Hz in real time, whose flow sensor drops out now and then."""
    uplink = {"report_every": REPORT_S, "latents": False}
    bundle, pieces = fleet.enroll("live", source={"stdin": True}, uplink=uplink), []
    address = counted(bundle.credentials.cloud, pieces)
    moved = replace(bundle, credentials=replace(bundle.credentials, cloud=address))
    (fleet.folder / "live.bundle").write_bytes(moved.to_bytes())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    run = subprocess.Popen([*HUSHFLEET, "edge", "run", "live.toml"], cwd=fleet.folder, **pipes)
    fleet.wait(lambda: any(d.device == "live" and d.release for d in fleet.devices()), "it", 60)
    command = "read", "reader.bundle", "--device", "live", "--events", "--follow", "--json"
    follow = subprocess.Popen([*HUSHFLEET, *command], cwd=fleet.folder, **pipes)
    arrivals = queue.SimpleQueue()

    def listen():
        for line in follow.stdout:
            arrivals.put((time.time(), json.loads(line)))

    threading.Thread(target=listen, daemon=True).start()
    began, settled = time.time(), 2 * REPORT_S + REPORT_S // 2
    run.stdin.write(",".join(["timestamp", *normal.columns]).encode() + b"\n")
    for second, row in enumerate(normal.head(settled + WATCHED_S).iter_rows()):
        time.sleep(max(0, began + second - time.time()))
        if second == settled:
            pieces.clear()
        flow = "" if 20 <= second % FAULT_EVERY_S < 30 else row[-1]
        run.stdin.write(",".join(map(str, (began + second, *row[:-1], flow))).encode() + b"\n")
        run.stdin.flush()
    payload, segments = sum(pieces), len(pieces)
    for process in (run, follow):
        process.terminate()
        process.wait()
    events = [arrivals.get() for _ in range(arrivals.qsize())]
    delays = [at - datetime.fromisoformat(event["time"]).timestamp() for at, event in events]
    yield Row("a live pump: events that reached the reader", len(delays))
    yield Row("a live pump: seconds to the reader, median", statistics.median(delays))
    yield at_most("a live pump: seconds to the reader, longest", max(delays), 15)
    a_month = MONTH_S / WATCHED_S / 1e6
    yield at_most("a live pump: MB a month of TLS, both ways", payload * a_month, 200)
    # A piece is at least one TCP segment, with 52 bytes of headers, and may be acknowledged alone.
    yield Row("a live pump: with TCP and IP headers, at most", (payload + 104 * segments) * a_month)


def wearables(data, fleet, label, test_sites):
    """A labelled job on default settings but for its length, and then the unseen people."""
    people = sorted(path for path in data.iterdir() if path.is_dir())
    tables = [read_table(path) for path in find_tables(people[0])]
    classes = sorted({name for table in tables for name in table.labels(label).unique()})
    job = {"channels": tables[0].frame.columns[:6], "label": label, "classes": classes}
    sites = [fleet.folder / f"people{number}" for number in range(3)]
    for number, person in enumerate(people[:-test_sites]):
        sites[number % 3].mkdir(exist_ok=True)
        for path in find_tables(person):
            (sites[number % 3] / f"{person.name}-{path.name}").symlink_to(path.resolve())
    reader = train(fleet, sites, {"data": job, "training": BRIEFLY})
    read = replayed(fleet, reader, "unseen", people[-test_sites:])
    flagged = np.mean((read["quality"] != "ok").to_numpy())
    yield at_most(f"{data.name}: healthy windows given a fault", flagged, 0.005)
    yield Row(f"{data.name}: healthy windows with an alert", read["alert"].mean())


def measure(data):
    if data is None:
        raise SystemExit("Pass --data, a folder that holds skab, shoulder and motionsense.")
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        yield from skab(data / "skab", fleet)
    for name, label, test_sites in (("shoulder", "exercise", 2), ("motionsense", "activity", 6)):
        with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
            yield from wearables(data / name, fleet, label, test_sites)


if __name__ == "__main__":
    main(__doc__, measure)
