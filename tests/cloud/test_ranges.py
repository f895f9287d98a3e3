"""Every range and summary is a filter over a plain read, however the records lie in time."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hushfleet.ml import cloud_plan
from hushfleet_cloud.store import Store, tables
from simulated import Device
from support import Fleet, hushfleet, json_lines

MIDNIGHT = datetime(2027, 3, 2, tzinfo=UTC)
# The windows of each record, in hours from that midnight. They overlap, go back, and cross days.
RECORDS = [
    [30, 31, 32],
    [-3, -2, -1],
    [-20, 5, 60],
    [-1, 0, 1],
    [2, 3, 4],
    [4, 3, 2],
    [-30, -29, -28],
    [6, 7],
    [23, 24],
    [8],
]
hours = st.none() | st.integers(-32, 62) | st.sampled_from([-1, 0, 2, 4, 24])


def at(hour):
    return None if hour is None else MIDNIGHT + timedelta(hours=hour)


@pytest.fixture(params=["sqlite", "postgres"])
def fleet(request, tmp_path):
    data = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Fleet(tmp_path, data) as fleet:
        device = Device(fleet.enroll("pi"), fleet.release_untrained())
        device.send(*(device.seal(times=[at(h).timestamp() for h in each]) for each in RECORDS))
        fleet.physio = fleet.grant("physio", "role:physio", "site:test")
        fleet.settle()
        yield fleet


def test_any_range_or_summary_is_a_filter_over_a_plain_read(fleet):
    everything = fleet.physio.answers()
    assert len(everything) == sum(map(len, RECORDS))

    @settings(max_examples=20)
    @given(hours, hours)
    @example(None, None)
    @example(3, 4)
    @example(None, 0)
    def check(first, last):
        if None not in (first, last):
            first, last = sorted([first, last])
        start, end = at(first), at(last)
        expected = everything.filter(
            pl.col("time").is_between(start or at(-99), end or at(99), closed="left")
        )
        assert fleet.physio.answers("pi", start, end).rows() == expected.rows()
        assert not fleet.physio.unread

        daily = fleet.physio.daily("pi", start, end)
        by_day = expected.group_by(day=pl.col("time").dt.date())
        means = by_day.agg(pl.col("^score.*$").mean(), windows=pl.len()).sort("day")
        assert daily["day", "windows"].rows() == means["day", "windows"].rows()
        assert not fleet.physio.unread
        if len(means):
            found, wanted = (frame.select("^score.*$").to_numpy() for frame in (daily, means))
            np.testing.assert_allclose(found, wanted, atol=cloud_plan.MAX_SCORE_ERROR)

    check()
    span = "--from", at(3).isoformat(), "--to", at(4).isoformat()
    printed = hushfleet("read", "physio.bundle", "--json", *span, cwd=fleet.folder)
    assert (len(json_lines(printed.stdout)), printed.stderr) == (2, "")

    Store(fleet.data).database.run(tables.records.delete().filter_by(sequence=3))
    fleet.physio.answers("pi", at(3), at(4))
    assert "records 3 to 3 are missing" in str(*fleet.physio.unread)
