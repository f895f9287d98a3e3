"""A card that is restored from an older image numbers its records again, and loses none."""

import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from hushfleet_owner import changes
from support import Fleet

ROWS, WINDOWS = 400, 49
# Far ahead of the device's own clock, as a sensor's can be.
FIRST_DAY = datetime(2090, 1, 1, tzinfo=UTC)


def record_day(fleet, day):
    """Leave one new recording in the device's folder, and run the agent until it has sent it."""
    shutil.rmtree(fleet.folder / "in", ignore_errors=True)
    (fleet.folder / "in").mkdir()
    times = [FIRST_DAY + timedelta(days=day, seconds=second) for second in range(ROWS)]
    frame = pl.DataFrame(np.random.default_rng(day).normal(size=(ROWS, 3)), list("xyz"))
    frame.with_columns(time=pl.Series(times)).write_csv(fleet.folder / f"in/{day}.csv")

    def has_arrived():
        rows = fleet.reader.signal()
        return len(rows.filter(pl.col("time").is_in(times))) >= ROWS

    assert len(fleet.replay("pi")) == WINDOWS
    fleet.start("pi", "edge", "run", fleet.folder / "pi.toml")
    fleet.wait(has_arrived, "the signal", 120)
    fleet.stop("pi")
    fleet.replay("pi")


@pytest.mark.parametrize("new_key", [False, True])
def test_a_restored_card_loses_neither_its_answers_nor_its_signal(tmp_path, new_key):
    with Fleet(tmp_path) as fleet:
        fleet.release_untrained()
        archive = {"max_error": 0.01, "every": 0.2, "cell_bytes": 1024}
        fleet.enroll("pi", source={"files": ["in"]}, archive=archive)
        fleet.reader = fleet.grant("reader", "role:owner")
        record_day(fleet, 0)
        image = shutil.copytree(tmp_path / "pi.state", tmp_path / "image")
        record_day(fleet, 1)
        shutil.rmtree(tmp_path / "pi.state")
        image.rename(tmp_path / "pi.state")
        if new_key:
            fleet.grant("leaver", "x")
            changes.revoke(fleet.owner, "leaver")
        record_day(fleet, 2)

        second_day = FIRST_DAY + timedelta(days=1)
        for read, count in ((fleet.reader.answers, WINDOWS), (fleet.reader.signal, ROWS)):
            assert read()["time"].dt.day().sort().to_list() == sorted([1, 2, 3] * count)
            assert not fleet.reader.unread
            assert len(read(start=second_day)) == 2 * count
        assert fleet.reader.daily()["windows"].to_list() == [WINDOWS] * 3
        assert len(next(fleet.reader.follow())) == 3 * WINDOWS
