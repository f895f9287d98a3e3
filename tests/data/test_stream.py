import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hushfleet.data.options import ReadOptions
from hushfleet.data.stream import LineParser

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
