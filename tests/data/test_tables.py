import gzip

import numpy as np
import pytest

from hushfleet.data.tables import find_tables, read_table
from hushfleet.errors import InputError
from support import hushfleet, json_lines

CLEAN = "a,b,kind\n0.5,1200,x\n-1.25,,y\n3,7,x\n"
SAVED = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "a;b;kind\n0,5;1200;x\n-1,25;;y\n3;7;x\n",
    "grouped": "a;b;kind\n0,5;1.200;x\n-1,25;;y\n3;7;x\n",
    "quoted thousands": 'a,b,kind\n0.5,"1,200",x\n-1.25,,y\n3,7,x\n',
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "  a   b kind\n0.5 1200  x\n-1.25 ? y \n3 7 x\n",
    "padded": "a, b, kind\n0.5, 1200, x\n-1.25, NA, y\n3, 7, x\n",
    "title": "Pump 7\n\n" + CLEAN,
    "spreadsheet": "Pump 7,,,,\n,,,,\na,b,kind,,\n0.5,1200,x,,\n,,,,\n-1.25,,y,,\n3,7,x,,\n,,,,\n",
    "order and case": "KIND,B,A\nx,1200,0.5\ny,,-1.25\nx,7,3\n",
}


def table_of(tmp_path, text, name="data.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / name)


@pytest.mark.parametrize("text", [CLEAN, *SAVED.values()], ids=["clean", *SAVED])
def test_files_as_people_save_them(tmp_path, text):
    table = table_of(tmp_path, text)
    np.testing.assert_equal(table.numbers(["a", "b"]), [[0.5, 1200], [-1.25, np.nan], [3, 7]])
    assert table.labels("kind").to_list() == ["x", "y", "x"]
    assert len(table.describe()) == 3


def test_columns_without_a_header_are_numbered(tmp_path):
    table = table_of(tmp_path, gzip.compress(b"63,?,1.0\n44,2,0\n"), "a.data.gz")
    np.testing.assert_equal(table.numbers(["1", "2"]), [[63, np.nan], [44, 2]])
    assert table.labels("3").to_list() == ["1", "0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a;b\n1,234;2\n5,678;3\n", "decimals or thousands"),
        ("a;b\n0,5;2\n0.25;3\n", "mixes decimal commas"),
        ("a,A\n1,2\n", "2 columns are named"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "data row 2 has more values"),
        ("a,b\n1,2\noops,4\n5,6\n", "'oops' in data row 2"),
        ("a,c\n1,2\n", "no column 'b'. Its columns are: a, c"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        table_of(tmp_path, text).numbers(["a", "b"])


def test_a_folder_yields_its_data_files_only(tmp_path):
    for name in ("b.csv", "a.TSV", "c.csv.gz", "README.txt", "._b.csv", "notes.md"):
        (tmp_path / name).touch()
    assert [path.name for path in find_tables(tmp_path)] == ["a.TSV", "b.csv", "c.csv.gz"]


def test_inspect(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    [found] = json_lines(hushfleet("inspect", tmp_path / "a.csv", "--json").stdout)
    assert found["rows"] == 3
    assert found["columns"][1:] == [
        {"name": "b", "kind": "number", "missing": 1, "min": 7, "max": 1200},
        {"name": "kind", "kind": "text", "missing": 0, "min": None, "max": None},
    ]
    assert "No such file" in hushfleet("inspect", tmp_path / "b.csv", check=False).stderr
