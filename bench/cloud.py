"""The cloud through gRPC, envelopes and SQLite: throughput, two kills, and a growing history.

It measures by the clock, so run it on a quiet machine. It takes three minutes and 5 GB of disk.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from harness import Row, at_least, at_most, cpu_ms, main

# isort: split
import numpy as np
import psutil
import sqlalchemy as sa
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.access.pki.credentials import Address
from hushfleet.release import Release
from hushfleet.support.errors import Unreachable
from hushfleet.transport import Link, wide_mutual_tls
from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud.store import Store, backup, tables
from hushfleet_protos.reading_pb2 import ReadQuery
from rig import demo_fleet

# isort: split
from simulated import Device
from support import Fleet

DEVICES, RECORDS_EACH = 200, 3
LOAD = 0.6  # of the measured capacity, while the cloud is being killed


def measure(_: Path | None) -> Iterator[Row]:
    with demo_fleet() as (fleet, release):
        devices = [ready_device(fleet, release, f"pi{n}") for n in range(8)]
        rates = {}
        for workers in (1, 2):
            bare = bare_ms(devices[0], fleet)
            rates[workers], spent_ms = throughput(fleet, devices, workers)
            yield Row(f"{workers} workers: bare engine, ms a record", bare)
            yield Row(f"{workers} workers: records a second", rates[workers])
            yield Row(f"{workers} workers: processor ms a record, all processes", spent_ms)
            share = rates[workers] / workers * bare / 1e3
            yield at_least(f"{workers} workers: share of the bare engine, each core", share, 0.8)
        yield at_least("two workers against one", rates[2] / rates[1], 1.7)

        devices += [ready_device(fleet, release, f"pi{n}") for n in range(8, DEVICES)]
        yield from two_kills(fleet, devices, LOAD * rates[2])
        yield from long_history(fleet)


def ready_device(fleet: Fleet, release: Release, name: str) -> Device:
    device = Device(fleet.enroll(name), release)
    device.send(device.seal(release.windows_per_request))
    return device


def bare_ms(device: Device, fleet: Fleet) -> float:
    record, [key] = device.seal(), device.keys
    device.send(record)
    request = device.request_in(record, fleet.owner)
    runner = hf.Runner(device.release.plan, key.evaluation)
    return cpu_ms(lambda: runner.run(request), 15)


def cloud_processes(fleet: Fleet) -> list[psutil.Process]:
    parent = psutil.Process(fleet.pid("cloud"))
    return [parent, *parent.children()]


def throughput(fleet: Fleet, devices: list[Device], workers: int) -> tuple[float, float]:
    """Devices take turns, and outnumber a worker's cached keys, so every record loads its keys."""
    fleet.stop("cloud")
    fleet.start_cloud("--workers", workers)
    store, windows = Store(fleet.data), devices[0].release.windows_per_request

    def run(rounds: int) -> tuple[float, float]:
        load = [(device, device.seal(windows)) for _ in range(rounds) for device in devices]
        spent = -sum(sum(process.cpu_times()[:2]) for process in cloud_processes(fleet))
        began = time.monotonic()
        for device, record in load:
            device.send(record)
        fleet.wait(lambda: not store.tasks.waiting(), "answers")
        seconds = time.monotonic() - began
        spent += sum(sum(process.cpu_times()[:2]) for process in cloud_processes(fleet))
        return len(load) / seconds, 1e3 * spent / len(load)

    run(3)  # each worker encodes the weights, and opens each envelope key, once
    return run(8 * workers)


def two_kills(fleet: Fleet, devices: list[Device], rate: float) -> Iterator[Row]:
    store, windows = Store(fleet.data), devices[0].release.windows_per_request
    fleet.wait(lambda: not store.tasks.waiting(), "answers")
    load = [(device, device.seal(windows)) for _ in range(RECORDS_EACH) for device in devices]
    due, memory, kills = dict[bytes, float](), [], []

    def deliver(device: Device, record) -> None:
        while True:
            with contextlib.suppress(Unreachable):
                device.send(record)
                return
            time.sleep(0.5)

    def restart() -> None:
        fleet.kill("cloud")
        fleet.start_cloud("--workers", 2)

    began = time.time()
    with ThreadPoolExecutor(32) as senders:
        for index, (device, record) in enumerate(load):
            time.sleep(max(0, began + index / rate - time.time()))
            due[record.header] = time.time()
            senders.submit(deliver, device, record)
            if index in (len(load) // 6, len(load) // 3):
                kills.append(time.time())
                threading.Thread(target=restart).start()
            if index in (len(load) * 2 // 3, len(load) - 1):
                memory.append(sum(p.memory_info().rss for p in cloud_processes(fleet)) / 1e6)
    fleet.wait(lambda: not store.tasks.waiting(), "answers")

    answered = tables.results.c.failure == ""
    columns = tables.records.c.header, tables.results.c.finished
    rows = [
        row
        for row in store.database.run(sa.select(*columns).join(tables.results).where(answered))
        if row.header in due
    ]
    name = f"{len(devices)} devices, killed twice"
    yield at_most(f"{name}: records lost", len(due) - len({row.header for row in rows}), 0)
    yield at_most(f"{name}: records stored twice", len(rows) - len({row.header for row in rows}), 0)
    delays = [row.finished - due[row.header] for row in rows]
    calm = [
        row.finished - due[row.header]
        for row in rows
        if not 0 < due[row.header] - kills[0] + 2 < kills[1] - kills[0] + 20
    ]
    for part, values in (("all records", delays), ("away from the kills", calm)):
        for percent in (50, 99):
            yield Row(
                f"{name}: p{percent} delay in s, {part}", float(np.percentile(values, percent))
            )
    yield Row(f"{name}: resident MB", memory[-1])
    yield at_most(f"{name}: memory at the end against two thirds in", memory[1] / memory[0], 1.05)


def long_history(fleet: Fleet) -> Iterator[Row]:
    """Read one device's last day from two clouds in turn. One has nine older copies of it all."""
    store, start = Store(fleet.data), datetime.fromtimestamp(time.time() - 86_400, UTC)
    fleet.grant("physio", "role:physio", "site:test")
    short, long = free_address(), fleet.owner.ledger.cloud
    backup.back_up(store, fleet.folder / "short" / "cloud.sqlite")
    fleet.stop("cloud")
    last = store.database.value(sa.select(sa.func.max(tables.records.c.id)))
    for copy in range(1, 10):
        for table, number in ((tables.records, "id"), (tables.results, "record")):
            shifts = {number: copy * last, "sequence": copy * 10**6}
            shifts |= dict.fromkeys(["start_time", "end_time", "finished"], -2 * copy * 86_400)
            moved = (c + shifts[c.name] if c.name in shifts else c for c in table.c)
            originals = sa.select(*moved).where(table.c[number] <= last)
            store.database.run(table.insert().from_select(table.c.keys(), originals))
    fleet.start_cloud()
    fleet.start_cloud("--data", fleet.folder / "short", "--listen", short, name="short")
    fleet.wait(lambda: "listening" in fleet.log("short"), "the second cloud")
    readers = {at: hf.Reader(fleet.folder / "physio.bundle", cloud=str(at)) for at in (short, long)}

    def fetch(address: Address) -> None:
        with Link(replace(fleet.owner.admin, cloud=address), wide_mutual_tls) as cloud:
            list(cloud.reading.Read(ReadQuery(devices=["pi0"], start=start.timestamp())))

    for name, work in {
        "fetching a day": fetch,
        "and decrypting it": lambda address: readers[address].answers("pi0", start),
        "status": lambda address: readers[address].fleet(),
    }.items():
        spent: dict[Address, list[float]] = {short: [], long: []}
        for address in (short, long) * 51:
            began = time.perf_counter()
            work(address)
            spent[address].append(1e3 * (time.perf_counter() - began))
        usual, tenfold = map(statistics.median, spent.values())
        yield Row(f"{name}, {last:,} records: ms", usual)
        yield at_most(f"{name}, ten times the history: ratio", tenfold / usual, 1.2)


if __name__ == "__main__":
    main(__doc__, measure)
