"""From rows as sensors stamp them to windows at the release's rate."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from hushfleet.data.recordings import stretches
from hushfleet.data.stream import Rows
from hushfleet.support.errors import InputError
from hushfleet_edge.sources.pace import Pace
from hushfleet_edge.sources.readings import Arrival, Origin, Readings
from hushfleet_edge.sources.timeline import Timeline
from hushfleet_edge.sources.windows import Windower
from support import SCHEMA

T0 = 1_700_000_000
RATE = 50
WINDOW, HOP = SCHEMA.window, SCHEMA.hop
BY_ROW_AND_AT_ONCE = pytest.mark.parametrize("size", [1, 10_000])


def signal(seconds):
    """A slow wave, a constant and a switch."""
    return np.c_[np.sin(2 * np.pi * 2 * seconds), np.full(len(seconds), 0.1), seconds % 2 > 1]


def cut(values, seconds, size, rate=RATE, counts=None):
    """Return each `Windows` of rows with these timestamps, which come `size` at a time."""
    timeline = Timeline(Counter() if counts is None else counts)
    timeline.expect(WINDOW, rate)
    origin, parts = Origin("sensor"), []
    times = T0 * 10**6 + np.round(seconds * 1e6).astype(int)
    for start in range(0, len(values), size):
        rows = Rows(values[start : start + size], times[start : start + size])
        parts += timeline.split(
            Readings.of(
                rows,
                origin=origin,
                first_row=start,
                channels=SCHEMA.channels,
                arrival=Arrival(0, 0),
            )
        )
    return list(filter(None, map(Windower(SCHEMA, rate).cut, parts + timeline.finish())))


def stacked(found):
    """Return [window, channel, step], and each window's seconds and first row."""
    return (
        np.concatenate([SCHEMA.windows(each.rows) for each in found]),
        np.concatenate([each.times for each in found]) - T0,
        np.concatenate([each.first_rows for each in found]),
    )


@BY_ROW_AND_AT_ONCE
@pytest.mark.parametrize("given", [20, 25, 62.5, 100, 400])
def test_timestamped_rows_are_brought_to_the_rate(given, size):
    seconds = np.arange(3 * given) / given
    found = cut(signal(seconds), seconds, size)
    windows, times, first_rows = stacked(found)
    expected = SCHEMA.windows(signal(np.arange(3 * RATE) / RATE))
    assert len(windows) >= len(expected) - 1
    np.testing.assert_allclose(windows[:, 0], expected[: len(windows), 0], atol=0.05)
    assert (windows[:, 1] == 0.1).all()
    assert 0 <= windows[:, 2].min() <= windows[:, 2].max() <= 1
    starts = np.arange(len(windows)) * HOP
    np.testing.assert_allclose(times, (starts + WINDOW - 1) / RATE, atol=1e-5)
    np.testing.assert_allclose(first_rows, starts * given / RATE, atol=1)
    assert not any(each.wrong_rate for each in found)


def test_a_tone_above_the_rate_is_filtered_out_and_blanks_do_not_spread():
    seconds = np.arange(800) / 200
    values = signal(seconds)
    values[:, 0] = np.sin(2 * np.pi * 45 * seconds)  # it would pass for 5 Hz
    values[400:440, 1] = np.nan
    [found] = cut(values, seconds, 10_000)
    assert np.abs(found.rows[3:, 0]).max() < 0.02
    assert np.isnan(found.rows).sum(0).tolist() == [0, 10, 0]


@pytest.mark.parametrize("size", [1, 10, 10_000])
@pytest.mark.parametrize("stamps", ["jitter", "burst", "equal burst", "whole seconds"])
def test_rows_at_the_rate_pass_unchanged_however_they_are_stamped(stamps, size):
    rows, noise = np.arange(400), np.random.default_rng(0).uniform(size=400)
    seconds = {
        "jitter": (rows + 0.6 * noise) / RATE,
        "burst": rows // 10 * 10 / RATE + (rows % 10 + noise**8) * 2e-5,
        "equal burst": (rows + 3) // 10 * 10 / RATE,
        "whole seconds": (rows + 20) // RATE,
    }[stamps]
    values, counts = signal(rows / RATE), Counter()
    windows, _, _ = stacked(cut(values, seconds, size, counts=counts))
    np.testing.assert_equal(windows, SCHEMA.windows(values))
    assert not counts["gaps"]


@pytest.mark.parametrize("rate", [None, RATE])
def test_a_gap_among_bursts_is_still_one(rate):
    rows, counts = np.arange(400), Counter()
    seconds = rows // 10 * 10 / RATE + rows % 10 * 2e-5 + 3 * (rows >= 200)
    _, _, first_rows = stacked(cut(signal(seconds), seconds, 10, rate, counts))
    assert first_rows.tolist() == [*range(0, 185, HOP), *range(200, 385, HOP)]
    assert counts["gaps"] == 1


def test_bursts_at_another_rate_are_spread_out_and_resampled():
    rows = np.arange(600)
    windows, _, _ = stacked(cut(signal(rows / 100), rows // 10 / 10 + rows % 10 * 2e-5, 10))
    expected = SCHEMA.windows(signal(np.arange(300) / RATE))
    np.testing.assert_allclose(windows[:, 0], expected[: len(windows), 0], atol=0.05)


def test_a_change_of_rate_is_followed_within_two_windows():
    seconds = np.r_[np.arange(100) / RATE, 2 + np.arange(400) / 100, 6 + np.arange(100) / RATE]
    windows, times, _ = stacked(cut(signal(seconds), seconds, 1))
    expected = [signal(end - np.arange(WINDOW)[::-1] / RATE)[:, 0] for end in times]
    wrong = times[np.abs(windows[:, 0] - expected).max(1) > 0.05]
    since_change = wrong - np.where(wrong > 6, 6, 2)
    assert ((since_change > 0) & (since_change < 2 * WINDOW / RATE)).all()


@BY_ROW_AND_AT_ONCE
def test_rows_that_are_far_too_slow_are_at_a_wrong_rate(size):
    seconds = np.arange(100) / 5
    assert {each.wrong_rate for each in cut(signal(seconds), seconds, size)} == {True}


@BY_ROW_AND_AT_ONCE
@pytest.mark.parametrize(
    ("row", "error"), [(0, -T0), (1, 3600), (2, 2e9), (15, -60), (50, 2e9), (103, 2e9)]
)
def test_a_wild_timestamp_moves_nothing_and_is_mended(row, error, size):
    seconds, counts = np.arange(104) / RATE, Counter()
    sound = stacked(cut(signal(seconds), seconds, size))
    wild = seconds + error * (np.arange(104) == row)
    np.testing.assert_equal(stacked(cut(signal(seconds), wild, size, counts=counts)), sound)
    assert +counts == {"rows": 104, "wild_times": 1}


def test_a_clock_without_a_date_shows_gaps_and_the_rate_and_rows_take_their_arrival():
    seconds = np.r_[0:100, 500:600] / 100
    rows = Rows(signal(seconds), None, elapsed=np.round(seconds * 1e6).astype(int))
    readings = Readings.of(
        rows, origin=Origin("port"), first_row=0, channels=SCHEMA.channels, arrival=Arrival(T0, 0)
    )
    parts = Timeline(Counter()).split(readings)
    _, times, first_rows = stacked(list(map(Windower(SCHEMA, RATE).cut, parts)))
    assert first_rows.tolist() == [0, 16, 32, 48, 100, 116, 132, 148]
    np.testing.assert_allclose(times, 0, atol=1e-3)


def test_a_step_of_the_devices_clock_is_no_gap_and_a_silence_is():
    timeline, origin, parts = Timeline(Counter()), Origin("port", real_time=True), []
    for row in range(30):
        ticks = row + 100 * (row >= 20)
        parts += timeline.split(
            Readings.of(
                Rows(np.zeros((1, 3)), None),
                origin=origin,
                first_row=row,
                channels=SCHEMA.channels,
                arrival=Arrival(now=ticks + T0 * (row >= 10), monotonic=ticks),
            )
        )
    assert [part.first_row for part in parts if not part.continues] == [0, 20]


def test_training_reads_a_recording_as_the_agent_does(tmp_path):
    def write(seconds):
        lines = [f"{T0 + t:.6f},{x},{y},{z},walk\n" for t, (x, y, z) in zip(seconds, values)]  # noqa: B905
        path.write_text(f"time,x,y,z,{SCHEMA.label}\n" + "".join(lines))

    path, schema = tmp_path / "a.csv", replace(SCHEMA, rate=RATE)
    seconds = np.r_[0:300, 1000:1300] / 100
    values = signal(seconds)
    seconds[100] = 1e9
    write(seconds)
    ours = [recording.windows(schema)[0] for recording in stretches(path, schema)]
    windows, _, first_rows = stacked(cut(values, seconds, 7))
    np.testing.assert_allclose(np.concatenate(ours), windows, atol=1e-6)
    assert len(ours) == 2 == 1 + sum(b - a != 2 * HOP for a, b in pairwise(first_rows))

    write(np.arange(100))
    with pytest.raises(InputError, match="too slowly for rate = 50"):
        stretches(path, schema)


def wrong_rates(seconds, size=1, busy=0.0):
    """Whether each window is flagged, if rows without stamps arrive at these times."""
    pace, timeline, windower = Pace(), Timeline(Counter()), Windower(SCHEMA, 5)
    origin, flags, ready = Origin("stdin"), [], 0
    for number, now in enumerate(seconds):
        readings = Readings.of(
            Rows(np.zeros((size, 3)), None),
            origin=origin,
            first_row=number * size,
            channels=SCHEMA.channels,
            arrival=Arrival(T0 + now, now),
        )
        rate = pace.measure(readings, asked=round(ready * 1e6))
        ready = max(ready, now) + busy
        [part] = timeline.split(replace(readings, arrival_rate=rate))
        if windows := windower.cut(part):
            flags += [windows.wrong_rate] * len(windows)
    return flags


@pytest.mark.parametrize("given", [1, 2.5, 10, 20])
def test_rows_without_stamps_that_come_live_at_another_rate_are_flagged(given):
    assert all(wrong_rates(np.arange(200) / given)[1:])


def test_jitter_bursts_a_stall_a_backlog_and_a_replay_are_no_wrong_rate():
    steady = np.arange(400) / 5
    assert not any(wrong_rates(steady + np.random.default_rng(0).uniform(0, 0.15, 400)))
    assert not any(wrong_rates(steady * 10, size=10))
    assert not any(wrong_rates(np.where((steady > 20) & (steady < 30), 30, steady)))
    assert not any(wrong_rates(steady / 2, busy=0.1))  # as fast as the agent takes them
    assert not any(wrong_rates(steady / 20))
    assert not any(wrong_rates(steady, size=WINDOW))
