import csv
import re
from datetime import datetime
from types import SimpleNamespace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hushfleet as hf
from hushfleet.records import companion_stream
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


def metadata(stream, sequence, companions=0):
    return SimpleNamespace(
        device="pi", stream=stream, sequence=sequence, companions=companions, start=0
    )


@given(st.lists(st.integers(0, 12), min_size=1))
def test_gaps_and_repeats_are_those_of_a_plain_set(numbers):
    sequences, seen = Sequences(), set()
    for number in numbers:
        sequences.add(metadata(b"s", number), reaches=0)
        header = SimpleNamespace(body_digest=bytes([number]))
        assert sequences.is_repeat(header, 1) == (number in seen)
        seen.add(number)
    missing = []
    for gap in sequences.gaps():
        named = [*map(int, re.findall(r"\d+", str(gap)))]
        missing += range(named[0], named[1] + 1) if named[1:] else range(named[0])
    assert missing == sorted(set(range(max(seen))) - seen)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=12), st.randoms())
def test_no_record_lacks_before_the_time_that_a_history_is_complete_until(records, random):
    """Each record is of one of two kinds, and is withheld if its lot is 0. It takes one second."""
    streams, counts, sent, withheld = (b"s", companion_stream(b"s")), [0, 0], [], []
    for second, (kind, lot) in enumerate(records):
        record = metadata(streams[kind], counts[kind], companions=counts[not kind])
        (sent if lot else withheld).append((record, second))
        counts[kind] += 1
    random.shuffle(sent)
    sequences = Sequences()
    for record, second in sent:
        sequences.add(record, reaches=second)

    until = sequences.complete_until(with_reports=True).get("pi")
    if withheld:
        assert until is None or until.timestamp() < withheld[0][1]
    else:
        assert until.timestamp() == len(records) - 1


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


def test_a_later_header_does_not_stand_in_for_withheld_reports():
    sequences = Sequences()
    sequences.add(metadata(b"s", 0, companions=10), reaches=300)
    sequences.add(metadata(companion_stream(b"s"), 50), reaches=None)
    assert sequences.complete_until(with_reports=True) == {}
    assert "a gap before record 50" in str(*sequences.gaps())
