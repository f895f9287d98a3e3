from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hushfleet.data.options import ReadOptions
from hushfleet.data.stream import LineParser, Rows
from hushfleet.data.tables import read_pieces, read_table

ODD = "|NA|-200|1e400|1,234|1.2.3|Total|time| 3 |1 234|.|1_0|+.5|5.|1e30|2024-02-30 10:00:00|a;b"


@settings(max_examples=200)
@given(
    st.sampled_from(["17000000{:02}", "2024-02-03 10:00:{:02}.5", "2024-02-03T10:00:{:02}Z"]),
    st.sampled_from(".,"),
    st.sampled_from(["UTC", "Asia/Tokyo"]),
    st.dictionaries(st.integers(2, 59), st.sampled_from(ODD.split("|")), max_size=2),
)
def test_many_lines_at_once_read_as_they_do_one_by_one(stamp, mark, zone, odd):
    cells = [cell for n in range(30) for cell in (stamp.format(n), f"{n}{mark}5")]
    cells = [odd.get(index, cell) for index, cell in enumerate(cells)]
    first, *lines = (f"{a};{b}\n".encode() for a, b in zip(cells[::2], cells[1::2], strict=True))
    found = []
    for pieces in (lines, [b"".join(lines)]):
        parser = LineParser(["x"], ReadOptions(missing=(-200,), decimal=mark, time_zone=zone))
        rows = [parser.feed(piece) for piece in (b"time;x\n" + first, *pieces)]
        columns = zip(*((each.values, each.times) for each in rows), strict=True)
        found.append([*map(np.concatenate, columns), parser.counts])
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("later", "rows"),
    [
        ("y,time,x\n2,1700000001,1\n", [[1, 2]]),
        ("Y;X;time\ns;s;s\n2;1;1700000001\n", [[1, 2]]),
        ("time,x,y\n1700000001,1,2\n", [[1, 2]]),
        ("y,time\n2,1700000001\n", [[np.nan, 2]]),
        ("x is warming up\n1700000001,1,2\n", [[1, 2]]),
    ],
    ids=["reordered", "respelled", "repeated", "short of a channel", "a remark"],
)
def test_a_new_header_is_obeyed(later, rows, size):
    parser, text = LineParser(["x", "y"]), f"time,x,y\n1700000000,1,2\n{later}".encode()
    found = Rows.joined([parser.feed(text[at : at + size]) for at in range(0, len(text), size)])
    np.testing.assert_equal(found.values, [[1, 2], *rows])
    assert (found.times // 10**6).tolist() == [1_700_000_000, 1_700_000_001]


@pytest.mark.parametrize("minutes", [1, 30, 60, -20])
def test_the_repeated_hour_is_resolved_by_order_in_streams_files_and_pieces(tmp_path, minutes):
    midnight = datetime(2024, 10, 27, tzinfo=UTC).timestamp()
    seconds = [int(midnight) + 60 * minute for minute in range(-120, 240, abs(minutes))]
    seconds = seconds[:: np.sign(minutes)]
    london = ZoneInfo("Europe/London")
    lines = [f"{datetime.fromtimestamp(s, london):%Y-%m-%d %H:%M:%S},1\n" for s in seconds]
    (path := tmp_path / "a.csv").write_text("time,x\n" + "".join(lines))
    options = ReadOptions(time_zone=london.key)
    parser = LineParser(["x"], options)
    for times in (
        [parser.feed(line).times for line in path.read_bytes().splitlines(keepends=True)][1:],
        [read_table(path, options).times()],
        [piece.times() for piece in read_pieces(path, options, size=200)],
    ):
        assert (np.concatenate(times) // 10**6).tolist() == seconds
