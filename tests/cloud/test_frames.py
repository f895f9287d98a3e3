import csv

import polars as pl

from hushfleet_cli import frames


def test_names_and_labels_stay_text_in_a_spreadsheet(tmp_path):
    frame = pl.DataFrame({"answer": ["=1+1", "@x", "-2", 'a,"b', " +x"], "=name": [-1.5] * 5})
    frames.save(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        first, second = zip(*csv.reader(file), strict=True)
    assert first == ("answer", "'=1+1", "'@x", "-2", 'a,"b', "' +x")
    assert second[:2] == ("'=name", "-1.5")
