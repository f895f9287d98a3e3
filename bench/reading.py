"""Reading a month of one device, drawing it in Chromium, and the minutes of each exercise.

It measures by the clock, so run it on a quiet machine. It takes five minutes and 1 GB of disk.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from harness import Row, at_most, main

# isort: split
import numpy as np
import polars as pl
import psutil
import sqlalchemy as sa

import hushfleet as hf
from hushfleet import records
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.release import Release
from hushfleet.report import Flag, Report, Room
from hushfleet_cloud.store import Store, tables
from hushfleet_edge.uplink.sealing import Place
from rig import demo_fleet

# isort: split
from browsing import chromium, drawn, loaded, serving, until
from histories import STEP_S, shock, windows
from simulated import Device
from support import POLICY, Fleet, hushfleet, json_lines

WINDOWS = round(30 * 86_400 / STEP_S)
REPORTS_A_REQUEST = 10  # as on the default beat
REPEATS = 3
VIEWS = "span=month", "span=week", "span=day", "span=hour", "span=all&lane=device"


def measure(_: Path | None) -> Iterator[Row]:
    with demo_fleet() as (fleet, release):
        fleet.grant("physio", "role:physio", "site:test")
        for name, reports in (("replayed", 0), ("live", REPORTS_A_REQUEST)):
            count = fill(fleet, release, name, reports)
            yield from reading(fleet, name, count)
        yield from drawing(fleet, "live")
        yield from crowd(fleet)
        yield from minutes(fleet.folder)


def fill(fleet: Fleet, release: Release, name: str, reports: int) -> int:
    """Store a month of records, each sealed and signed by itself, and return how many.

    Evaluating them would take half an hour. So all requests hold the same latents, and are given
    the reply that the cloud made to the first. A reader checks and decrypts each one afresh.
    """
    rng = np.random.default_rng(0)
    labels = np.repeat(rng.integers(0, 7, WINDOWS), rng.geometric(1 / 20, WINDOWS))[:WINDOWS]
    month = windows(time.time() - STEP_S * (WINDOWS + 2), labels, channels=6)
    month["number"] = np.arange(WINDOWS)
    device = Device(fleet.enroll(name), release)
    device.send(device.seal(times=[month["time"][0] - 60]))
    fleet.settle()
    store = Store(fleet.data)
    stored = store.database.first(sa.select(tables.records).filter_by(device=name))._asdict()
    result = store.database.first(sa.select(tables.results).filter_by(record=stored["id"]))

    def sealed() -> Iterator[object]:
        size, sealer = release.windows_per_request, device.sealer
        for number, start in enumerate(range(0, WINDOWS, size)):
            table = month[start : start + size]
            events = shock(table, 0, 4) if number % 50 == 0 and len(table) > 5 else []
            for index, part in enumerate(np.array_split(table, reports) if reports else []):
                stream = records.companion_stream(device.stream)
                place = Place(stream, number * reports + index, companions=number + 1)
                report = Report(part, [] if index else events)
                room = Room(size // reports + 2)
                yield sealer.seal_report(release, report, room, place, span_of(table))
            table["flags"] |= Flag.REPORTED.value * bool(reports)
            place = Place(device.stream, number + 1, companions=(number + 1) * reports)
            report = Report(table, [] if reports else events)
            yield sealer.seal_request(
                release, device.latents, report, Room(size), place, span_of(table)
            )

    rows, results = [], []
    with mock.patch.object(SecretKey, "encrypt", return_value=b""):  # no reader is sent it
        for number, record in enumerate(sealed(), stored["id"] + 1):
            metadata = records.checked_header(record.header, device.bundle.credentials.identity)
            metadata = metadata.metadata
            place = {"stream": metadata.stream, "sequence": metadata.sequence, "id": number}
            span = {"start_time": metadata.start, "end_time": metadata.end, "kind": metadata.kind}
            rows.append(stored | place | span | {"header": record.header, "body": record.body})
            reply = result.reply if metadata.kind is records.RecordKind.LATENTS else b""
            results.append(result._asdict() | {"record": number, "reply": reply})
    with store.database.engine.begin() as connection:
        connection.execute(tables.records.insert(), rows)
        connection.execute(tables.results.insert(), results)
        connection.execute(tables.devices.update().filter_by(name=name).values(records=len(rows)))
    return len(rows)


def span_of(table: np.ndarray) -> tuple[float, float]:
    return float(table["time"][0]), float(table["time"][-1])


def reading(fleet: Fleet, name: str, count: int) -> Iterator[Row]:
    """Time the whole command, with the cloud on the same machine."""
    cloud, own = psutil.Process(fleet.pid("cloud")), psutil.Process()
    label = f"a {name} month, {count:,} records"
    for options in (["-o", fleet.folder / "month.parquet"], ["--summary", "minutes"]):
        costs = []
        for _ in range(REPEATS):
            (fleet.folder / "month.parquet").unlink(missing_ok=True)
            before = time.monotonic(), sum(own.cpu_times()[2:4]), sum(cloud.cpu_times()[:2])
            done = hushfleet("read", fleet.folder / "physio.bundle", "--device", name, *options)
            after = time.monotonic(), sum(own.cpu_times()[2:4]), sum(cloud.cpu_times()[:2])
            assert "Error" not in done.stderr, done.stderr
            costs.append(np.subtract(after, before))
        seconds, readers, clouds = np.median(costs, axis=0)
        yield at_most(f"{label}, read {options[0]}: s", seconds, 10)
        yield Row("  the reader's processor time", readers)
        yield Row("  the cloud's processor time", clouds)


def drawing(fleet: Fleet, name: str) -> Iterator[Row]:
    with serving(hf.Reader(fleet.folder / "physio.bundle")) as dashboard, chromium() as browser:
        until(lambda: not dashboard.feed.loading)
        began = time.monotonic()
        until(lambda: len(dashboard.feed.open(name).history.windows))
        yield Row("the dashboard: s until it shows the last days", time.monotonic() - began)
        history = loaded(dashboard, name).history
        yield Row("the dashboard: s until it has the month", time.monotonic() - began)
        assert len(history.windows) == WINDOWS + 1
        yield Row("the dashboard: MB that the month takes", history.windows.estimated_size("mb"))

        views = [f"name={name}&{view}" for view in VIEWS]
        for view, seconds in draw_times(browser.new_page(), dashboard.url, views).items():
            yield at_most(f"the dashboard: s to draw {view.partition('&')[2]}", seconds, 1)


def crowd(fleet: Fleet) -> Iterator[Row]:
    """Time the fleet's page with 2,000 more devices, which are enrolled and have not started."""
    names = [f"home-{number}" for number in range(2000)]
    (fleet.folder / "homes.csv").write_text("\n".join(["name", *names]))
    hf.Fleet(fleet.owner.path).enroll_from(fleet.folder / "homes.csv", POLICY)
    with serving(hf.Reader(fleet.folder / "physio.bundle")) as dashboard, chromium() as browser:
        until(lambda: not dashboard.feed.loading)
        assert len(dashboard.feed.devices) > 2000
        views = "sort=name", "search=e-19", "show=attention&page=7"
        spent = draw_times(browser.new_page(), dashboard.url, views)
        yield at_most("the dashboard: s to draw 2,000 devices", max(spent.values()), 1)


def draw_times(page, url: str, views: Sequence[str]) -> dict[str, float]:
    """Return each view's median seconds, from the change of the address until it is drawn."""
    page.goto(url)
    spent = {view: [] for view in views}
    for view in [*views] * 5:
        began = time.monotonic()
        page.goto(f"{url}#{view}")
        drawn(page)
        spent[view].append(time.monotonic() - began)
    return {view: statistics.median(seconds) for view, seconds in spent.items()}


def minutes(folder: Path) -> Iterator[Row]:
    """Set the minutes that the demo's reader gets for its two test people beside the truth."""
    [summary] = json_lines(hushfleet("demo", "--out", folder / "demo", "--json").stdout)
    each = pl.DataFrame(summary["minutes"])
    error = (pl.col("read") / pl.col("true") - 1).abs()
    together = each.group_by("answer", maintain_order=True).agg(pl.sum("read", "true"))
    for name, value in together.select("answer", error).rows():
        yield at_most(f"minutes of {name}, both people: error", value, 0.1)
    errors = each.select(error).to_series()
    yield Row("minutes of one exercise by one person: median error", errors.median())
    yield at_most("minutes of one exercise by one person: largest error", errors.max(), 0.1)


if __name__ == "__main__":
    main(__doc__, measure)
