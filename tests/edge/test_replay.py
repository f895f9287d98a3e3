"""A replay reads plain text as a stream, and must give what the reader of files gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.stream import LineParser
from hushfleet.data.tables import read_table
from hushfleet.errors import InputError
from hushfleet_edge.sources import Selection
from hushfleet_edge.sources.files import Replay

LONG = 30_000  # rows: more than one piece
TEXTS = {
    "plain": "time,x\n" + "2024-03-01T10:00:00.25Z,1.5\n" * LONG + "2024-03-01T10:00:01Z,-2",
    "a total": "name,x\n" + "a,1.5\n" * LONG + "Total,9\n",
    "a late quoted line break": "x,note\n" + "1,a\n" * LONG + '2,"b\nc"\n3,d\n',
    "a late decimal comma": "x;y\n" + "1;2\n" * LONG + "1.234;2\n" + "1;2\n" * LONG + "0,5;2\n",
    "a comma in another column": "x\ty\n" + "1.234\t0,5\n" * 40,
    "a late order of dates": "date,x\n" + "01/02/2024,1\n" * LONG + "13/02/2024,2\n",
}


def replayed(path):
    source, pieces = Replay([path], ()), []
    source.select(Selection(("x",), DEFAULTS))
    while not source.ended:
        pieces += filter(None, [source.read()])
    return [piece.rows for piece in pieces]


@pytest.mark.parametrize("name", TEXTS)
def test_a_replay_gives_the_files_rows(tmp_path, name):
    (path := tmp_path / "a.csv").write_text(TEXTS[name])
    table, pieces = read_table(path), replayed(path)
    np.testing.assert_equal(np.concatenate([rows.values for rows in pieces]), table.numbers(["x"]))
    if table.time_columns():
        np.testing.assert_equal(np.concatenate([rows.times for rows in pieces]), table.times())


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "it is empty"), ("x,y\n" + "1,2\n" * LONG + "ERR,2\n", "'ERR' in data row 30")],
    ids=["empty", "a late word"],
)
def test_a_replay_names_the_files_fault(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        replayed(tmp_path / "a.csv")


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
