import contextlib
import os
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from browsing import fetched, until
from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Schema
from hushfleet.support.errors import InputError
from hushfleet_cli.demo import diary, study
from support import hushfleet, json_lines, write_site

HOSTILE = "<script>$x$</script>"


def write_tables(folder, sites=3):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for site in range(sites):
        rows = [
            f"{n};{a:.3f};{'?' if n % 9 == 0 else f'{b:.3f}'};{HOSTILE if a > 0 else 'well'}"
            for n, (a, b) in enumerate(rng.normal(size=(200, 2)))
        ]
        text = "\n".join([f"id;{HOSTILE};b;state", *rows]).replace(".", ",")
        (folder / f"clinic {site}.csv").write_text(text)
    return folder


def test_the_demo_runs_on_a_users_tables(tmp_path, new_interpreters):
    data, out = write_tables(tmp_path / "data"), tmp_path / "out"
    arguments = "--data", data, "--label", "state", "--test-sites", "clinic 0", "--rounds", 12
    [summary] = json_lines(hushfleet("demo", *arguments, "--out", out, "--json").stdout)
    assert summary["windows"] == 200
    assert min(summary["edge_accuracy"], summary["cloud_accuracy"]) > 0.85
    assert summary["agreement"] >= 0.995
    assert summary["max_error"] < 0.005
    page = (out / "report.html").read_text()
    assert "6 devices trained" in page  # two sites are too few for a secure sum
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert "a model predicts <b>state</b>" in page
    assert f"hushfleet demo --dashboard --out {out}" in page
    assert sum(row["true"] for row in summary["minutes"]) == pytest.approx(200 / 60, abs=0.01)
    assert sum(row["read"] for row in summary["minutes"]) == pytest.approx(200 / 60, abs=0.01)

    command = [sys.executable, "-m", "hushfleet_cli", "demo", "--dashboard", "--out", out]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            address = run.stdout.readline().strip()
            until(lambda: fetched(f"{address}api/fleet")["counts"]["connected"] == 1)
            device = f"{address}api/device?name={summary['minutes'][0]['device']}"
            until(lambda: fetched(device).get("windows") == 200)
            assert 0.5 < (time.time() - fetched(device)["period"]["start"]) / 3600 < 24
        finally:
            run.terminate()
    until(lambda: not living(run.pid))


def test_the_test_sites_recordings_fall_on_five_past_days_in_order(tmp_path):
    now, schema = datetime(2027, 3, 10, 0, 5, tzinfo=UTC), Schema(("x",), "", (), window=8)

    def times(rows, rate):
        recordings = [Recording(np.zeros((rows, 1)), np.zeros(rows))] * 14
        paths = diary.write(recordings, schema, rate, tmp_path / str(rate), now)
        return pl.read_parquet(paths)["time"]

    assert times(2000, 50).dt.day().unique().to_list() == [4, 5, 7, 8, 9]
    for each in (times(2000, 25), times(50, 0.0001)):  # the second takes 13 weeks
        assert (each.is_sorted(), each.n_unique(), each.max() < now) == (True, len(each), True)


def test_the_shipped_data_is_eight_sites_and_two_unseen():
    planned = study.plan(None, None, [], None, None)
    assert [site.name for site in planned.test] == ["s09", "s10"]
    assert len(planned.training) == 8
    assert (planned.job_config.data.window, len(planned.job_config.data.classes)) == (128, 7)
    assert planned.job_config.data.aliases["FEL"] == "Forward elevation"


def test_a_wrong_site_or_label_is_named(tmp_path):
    data = write_tables(tmp_path / "data")
    with pytest.raises(InputError, match="no site 'x'"):
        study.plan(data, "state", ["x"], None, None)
    with pytest.raises(InputError, match="no column 'x'"):
        study.plan(data, "x", [], None, None)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    for seed in range(2):
        write_site(tmp_path / "data" / f"s{seed}", seed)
    command = [sys.executable, "-m", "hushfleet_cli", "demo", "--data", "data", "--rounds", "999"]
    demo = subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        assert any(line.startswith("Round 1/") for line in demo.stderr)
        assert len(living(demo.pid)) >= 4
        demo.send_signal(how)
        assert "Traceback" not in demo.communicate(timeout=60)[1]
        for _ in range(300):
            time.sleep(0.1 if living(demo.pid) else 0)
        assert not living(demo.pid)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(demo.pid, signal.SIGKILL)


def living(session):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            found += [stat] * (int(its_session) == session and state != "Z")
    return found
