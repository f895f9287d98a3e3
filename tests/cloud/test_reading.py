import csv
import re
from datetime import datetime
from types import SimpleNamespace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hushfleet as hf
from hushfleet_cli import frames
from hushfleet_reader.reader import query
from hushfleet_reader.sequences import Sequences


def test_names_and_labels_stay_text_in_a_spreadsheet(tmp_path):
    frame = pl.DataFrame({"answer": ["=1+1", "@x", "-2", 'a,"b', " +x"], "=name": [-1.5] * 5})
    frames.save(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        first, second = zip(*csv.reader(file), strict=True)
    assert first == ("answer", "'=1+1", "'@x", "-2", 'a,"b', "' +x")
    assert second[:2] == ("'=name", "-1.5")


@given(st.lists(st.integers(0, 12), min_size=1), st.booleans())
def test_gaps_and_repeats_are_those_of_a_plain_set(numbers, from_the_start):
    sequences, seen = Sequences(), set()
    for number in numbers:
        label = SimpleNamespace(device="pi", stream=b"", sequence=number)
        sequences.add(label)
        header = SimpleNamespace(body_digest=bytes([number]))
        assert sequences.is_repeat(header, 1) == (number in seen)
        seen.add(number)
    gaps = [re.findall(r"\d+", str(gap)) for gap in sequences.gaps(from_the_start=from_the_start)]
    missing = [n for first, last in gaps for n in range(int(first), int(last) + 1)]
    assert missing == sorted(set(range(0 if from_the_start else min(seen), max(seen))) - seen)


@pytest.mark.parametrize(
    "arguments",
    [
        ([], "2027-03-01"),
        ([], datetime(2027, 3, 2), datetime(2027, 3, 1)),
        ([7],),
        ([], None, None, "1"),
    ],
)
def test_a_query_that_cannot_be_meant_is_refused(arguments):
    with pytest.raises(hf.InputError):
        query(*arguments)
