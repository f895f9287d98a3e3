"""From a broker's messages to rows."""

import json
from collections import Counter

import numpy as np
import pytest

from hushfleet.data.options import DEFAULTS
from hushfleet.support.errors import InputError
from hushfleet_edge.settings import ChannelTopic, topic_matches
from hushfleet_edge.sources.base import ColumnSelection
from hushfleet_edge.sources.feed import Chunk
from hushfleet_edge.sources.messages import MessageFeed
from hushfleet_edge.sources.readings import Arrival, Origin

T0 = 1_700_000_000
NAN = np.nan
LIVE_STAMPED_OR_BACKLOG = pytest.mark.parametrize("how", ["live", "stamped", "backlog"])


def new_feed(channels=("flow", "temp"), topics=None):
    selection = ColumnSelection(channels, DEFAULTS)
    return MessageFeed(Origin("plant"), selection, Counter(), topics=topics or {}, join=True)


def rows(messages, feed=None):
    """Return the values and seconds of the rows that these (arrival, topic, payload) give."""
    feed, found = feed or new_feed(), []
    for seconds, topic, payload in messages:
        text = payload if isinstance(payload, str) else json.dumps(payload)
        chunk = Chunk(f"{text}\n".encode(), Arrival(T0 + seconds, seconds), topic)
        found.append(feed.take_burst([chunk]))
    found = list(filter(None, [*found, feed.flush(chunk.arrival)]))
    values = np.concatenate([each.values for each in found])
    return values, np.concatenate([each.times for each in found]) / 1e6 - T0


def sensors(how, **seconds):
    """A message for each reading, whose value is the second at which it was taken."""
    readings = sorted((float(t), name) for name, times in seconds.items() for t in times)
    for number, (t, name) in enumerate(readings):
        stamp = {"time": T0 + t} if how == "stamped" else {}
        yield t if how == "live" else number * 1e-4, f"plant/{name}", {name: t} | stamp


@LIVE_STAMPED_OR_BACKLOG
def test_a_message_for_each_sensor_gives_whole_rows(how):
    values, times = rows(sensors(how, flow=range(20), temp=np.arange(20) + 0.01))
    np.testing.assert_allclose(values, np.c_[0:20, 0.01:20])
    if how == "stamped":
        np.testing.assert_allclose(times, range(20))


@pytest.mark.parametrize("how", ["live", "stamped"])
def test_rows_fall_into_step_with_sensors_that_are_first_heard_in_mid_beat(how):
    values, _ = rows(sensors(how, flow=range(1, 20), temp=np.arange(20) + 0.01))
    np.testing.assert_allclose(values[-14:], np.c_[6:20, 6.01:20])


@LIVE_STAMPED_OR_BACKLOG
def test_a_slow_channel_is_held_for_as_long_as_its_habit_and_no_longer(how):
    values, _ = rows(sensors(how, flow=range(150), temp=[3.2, 13.2, 23.2, 33.2, 140.2]))
    flow, temp = values.T
    assert flow.tolist() == list(range(150))
    assert set(temp[:13]) == {3.2}
    assert set(temp[33:58]) == {33.2}
    assert np.isnan(temp[60:140]).all()
    assert set(temp[141:]) == {140.2}


@LIVE_STAMPED_OR_BACKLOG
@pytest.mark.parametrize("every", [1, 5])
def test_rows_keep_their_beat_when_the_fastest_channel_falls_silent(how, every):
    values, times = rows(sensors(how, flow=range(30), temp=np.arange(0, 61, every) + 0.01))
    assert len(values) == 61 or (how, len(values)) == ("backlog", 60)  # its beat shows no pause
    assert np.isnan(values[33:, 0]).all()
    assert not np.isnan(values[:, 1]).any()
    if how == "stamped":
        np.testing.assert_allclose(times, range(61), atol=0.02)


def test_a_channel_is_not_held_for_ever_if_it_spoke_once_or_all_were_silent():
    once, _ = rows(sensors("live", flow=range(400), temp=[0.1]))
    assert np.isnan(once[:, 1]).tolist() == [False] * 301 + [True] * 99
    outage, _ = rows(sensors("live", flow=np.r_[0:25, 1000:1005], temp=[0.1, 10.1, 20.1]))
    assert np.isnan(outage[:, 1]).tolist() == [False] * 25 + [True] * 5


def test_a_channel_that_never_speaks_is_missing_and_named(caplog):
    values, _ = rows(sensors("live", flow=range(20)))
    np.testing.assert_equal(values, np.c_[0:20, [NAN] * 20])
    assert "no column 'temp'" in caplog.text


def test_stamped_messages_are_joined_by_their_stamps_though_each_topic_comes_in_batches():
    messages = [
        (second + late, f"plant/{name}", {name: t, "ts": T0 + t})
        for second in range(5)
        for late, name in ((0, "flow"), (0.3, "temp"))
        for t in second + np.arange(10) / 10
    ]
    values, times = rows(messages)
    np.testing.assert_allclose(values, np.c_[0:5:0.1, 0:5:0.1])
    np.testing.assert_allclose(times, values[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("flow", "temp", "topics"),
    [
        ("1.5", "20", {}),
        ({"value": 1.5, "unit": "l/s"}, {"Value": 20}, {}),
        (
            {"a": {"b": 1.5}, "temp": 99},
            {"value": 20},
            {"flow": ChannelTopic("plant/flow", "a.b"), "Temp": ChannelTopic("+/temp")},
        ),
    ],
)
def test_a_topic_can_name_the_channel(flow, temp, topics):
    beat = [("plant/flow", flow), ("plant/status", {"online": True}), ("plant/temp", temp)]
    messages = [(second, *message) for second in range(3) for message in beat]
    assert rows(messages, new_feed(topics=topics))[0].tolist() == [[1.5, 20]] * 3


def test_a_value_that_a_whole_row_leaves_out_is_missing_and_text_is_read_as_before():
    table = [{"a": 1, "b": 2}, {"a": 3, "b": 4, "c": 5}, {"c": 6}, {"b": 7, "a": None, "c": 8}]
    feed = new_feed(("a", "b", "c"))
    values, _ = rows([(n, "t", row) for n, row in enumerate(table)], feed)
    np.testing.assert_equal(values, [[1, 2, NAN], [3, 4, 5], [NAN, NAN, 6], [NAN, 7, 8]])
    with pytest.raises(InputError, match="no column 'd'"):
        feed.check(ColumnSelection(("a", "d"), DEFAULTS))
    text = [(0, "plant/flow", "temp,flow"), (1, "plant/flow", "20,1.5\n21,2.5")]
    assert rows(text)[0].tolist() == [[1.5, 20], [2.5, 21]]


def test_topics_match_as_a_broker_matches_them():
    assert all(topic_matches(each, "a/b") for each in ("a/b", "#", "a/b/#", "+/+", "$share/g/a/+"))
    assert not any(topic_matches(each, "a/b") for each in ("a", "+", "a/b/+", "a.b", "a/"))
