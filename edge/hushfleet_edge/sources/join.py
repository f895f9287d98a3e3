"""Joining messages that each bring some of the channels into rows that have them all.

There is a row for each reading of the fastest channel, and the others hold their last. Habits are
counted in rows as well as in time, so a backlog that comes all at once joins as it would have live.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from hushfleet.data.timing import GAP

# Times are in microseconds.
START_WAIT = 15_000_000  # for every channel to speak once, before the first row
FIRST_HOLD = 300_000_000  # of a channel that has spoken once, and so has no habit yet
_QUIET = 5_000_000  # a shorter silence of all channels ends no hold
_LATE = 2_000_000  # that a timestamped message waits for another channel's earlier one
_SAME_CLOCK = 10_000_000  # channels whose stamps are further apart are not waited for
_JITTER = 50_000  # of times of arrival
_HABIT = 16  # steps
_MAX_WAITING = 4096  # messages


class Message(NamedTuple):
    topic: str
    values: dict[str, float]  # by channel
    stamp: int | None  # its own time, if it has one
    arrived: int  # by the monotonic clock
    label: str | None = None

    @property
    def time(self) -> int:
        return self.arrived if self.stamp is None else self.stamp


class Row(NamedTuple):
    values: dict[str, float]  # a channel that is absent is missing
    stamp: int | None
    label: str | None


@dataclass
class _Channel:
    """What a channel last said and in which row, and the steps between its messages."""

    value: float
    last: Message
    row: int
    time_steps: deque[int] = field(default_factory=lambda: deque(maxlen=_HABIT))
    row_steps: deque[int] = field(default_factory=lambda: deque(maxlen=_HABIT))

    @property
    def pace(self) -> float:
        """Its usual rows from one message to the next, leaving out one outage."""
        steps = sorted(self.row_steps)
        return round(statistics.fmean(steps[:-1] or steps), 1) if steps else math.inf

    @property
    def beat(self) -> int | None:
        """The time between its messages, if the last few were steady, as a backlog's are not."""
        last = sorted(list(self.time_steps)[-3:])
        return last[1] if len(last) == 3 and last[0] > 0.6 * last[2] else None

    def is_silent(self, row: int, now: int) -> bool:
        if not self.row_steps:
            return now - self.last.arrived > FIRST_HOLD
        return row - self.row > GAP * _habit(self.row_steps)


def _habit(steps: deque[int]) -> int:
    """Return the longest step but one, so that neither a burst nor one outage sets the habit."""
    return sorted(steps)[-2 if len(steps) > 2 else -1]


class Joiner:
    """Takes messages in their order of arrival, and returns the rows that each completes.

    Messages that are whole rows stay so, and a value that one of them leaves out is missing.
    """

    def __init__(self, channels: tuple[str, ...]) -> None:
        self.channels = channels
        self._shows_rows = deque[bool](maxlen=_HABIT)  # for each recent message
        self._latest = dict[str, tuple[Message, int]]()  # by channel, with the step before it
        self._queues = dict[str, deque[Message]]()  # by the first channel that they bring
        self._began: int | None = None
        self._started = False
        self._heard = dict[str, _Channel]()
        self._open = dict[str, Message]()  # by channel, for the row that is being gathered
        self._row = 0
        self._last_stamp: int | None = None
        self._label: str | None = None

    @property
    def whole_rows(self) -> bool:
        """Whether the recent messages are each a row."""
        return 3 * sum(self._shows_rows) >= len(self._shows_rows) > 0

    def add(self, message: Message) -> list[Row]:
        if not message.values:
            self._label = message.label or self._label
            return []
        self._note(message)
        if self.whole_rows:
            return [*self._flush_as_rows(), Row(message.values, message.stamp, message.label)]
        self._queues.setdefault(min(message.values), deque()).append(message)
        self._began = message.arrived if self._began is None else self._began
        crowded = sum(map(len, self._queues.values())) > _MAX_WAITING
        all_heard = self._latest.keys() >= set(self.channels)
        if self._started or all_heard or crowded or message.arrived - self._began > START_WAIT:
            return self._release(now=None if crowded else message.arrived)
        return []

    def finish(self) -> list[Row]:
        """Return the rows that wait, when no more messages will come."""
        return self._release(now=None) + self._close()

    def _note(self, message: Message) -> None:
        """Note whether the message looks like a row: whole, or with ever other channels."""
        earlier = [self._latest[name][0] for name in message.values if name in self._latest]
        regrouped = any(each.values.keys() != message.values.keys() for each in earlier)
        one_topic = all(each.topic == message.topic for each, _ in self._latest.values())
        count = len(message.values)
        self._shows_rows.append(
            count == len(self.channels) or (count > 1 and regrouped and one_topic)
        )
        for name in message.values:
            before, _ = self._latest.get(name, (message, 0))
            self._latest[name] = message, message.time - before.time

    def _flush_as_rows(self) -> list[Row]:
        if self._started:
            return self.finish()
        waiting = [message for queue in self._queues.values() for message in queue]
        self._queues.clear()
        waiting.sort(key=lambda message: message.arrived)
        return [Row(message.values, message.stamp, message.label) for message in waiting]

    def _release(self, now: int | None) -> list[Row]:
        """Join the waiting messages in order of time, as far as no earlier one may yet come."""
        if not self._started:  # the first rows take each channel's first value
            self._started = True
            for queue in self._queues.values():
                for name, value in queue[0].values.items():
                    self._heard[name] = _Channel(value, queue[0], row=self._row)
        rows = []
        while heads := [queue[0] for queue in self._queues.values() if queue]:
            stamped = all(head.stamp is not None for head in heads)
            first = min(heads, key=lambda head: (head.stamp if stamped else 0, head.arrived))
            if now is not None and now - first.arrived < _LATE and self._is_early(first):
                break
            rows += self._join(self._queues[min(first.values)].popleft())
        return rows

    def _is_early(self, message: Message) -> bool:
        """Whether another channel is due to bring a reading from before this one."""
        return message.stamp is not None and any(
            0 <= 1.5 * step < message.stamp - latest.time < _SAME_CLOCK
            for latest, step in self._latest.values()
        )

    def _join(self, message: Message) -> list[Row]:
        rows = []
        if self._open.keys() & message.values.keys():
            rows += self._close()
        elif self._starts_a_beat(message):
            rows += self._close(keep_beat=False)
        for name, value in message.values.items():
            self._hear(name, value, message)
        self._label = message.label or self._label
        if all(name in self._open or self._is_silent(name, message) for name in self.channels):
            rows += self._close()
        return rows

    def _starts_a_beat(self, message: Message) -> bool:
        """Whether most of a beat has passed, so that the message belongs with those after it."""
        beats = list(filter(None, (each.beat for each in self._heard.values())))
        if not beats or all(2 <= self._heard[name].pace < math.inf for name in self._open):
            return False  # a slow channel alone makes no row
        pause = message.time - max(each.time for each in self._open.values())
        floor = _JITTER if message.stamp is None else 0
        return max(0.6 * min(beats), floor) < pause < 1.4 * min(beats)

    def _hear(self, name: str, value: float, message: Message) -> None:
        channel = self._heard.setdefault(name, _Channel(value, message, self._row))
        if channel.last is not message:
            silence = message.arrived - channel.last.arrived
            for other in self._heard.values() if silence > _QUIET else ():
                habit = GAP * _habit(other.time_steps) if other.time_steps else FIRST_HOLD
                if other.row <= channel.row and silence > habit:  # all were silent
                    other.value = math.nan
            channel.time_steps.append(message.time - channel.last.time)
        channel.last = message
        self._open[name] = message

    def _is_silent(self, name: str, now: Message) -> bool:
        return name not in self._heard or self._heard[name].is_silent(self._row, now.arrived)

    def _close(self, *, keep_beat: bool = True) -> list[Row]:
        """Return the open row, after any that a silent fastest channel would have made."""
        if not self._open:
            return []
        pacer = self._heard[min(sorted(self._open), key=lambda name: self._heard[name].pace)]
        stamp = pacer.last.stamp
        rows = []
        if keep_beat and 2 <= pacer.pace < math.inf:
            usual = min(statistics.median_low(pacer.row_steps), _MAX_WAITING)
            lacking = pacer.row + usual - self._row
            for later in range(lacking, 0, -1):
                between = None
                if stamp is not None and self._last_stamp is not None:
                    between = stamp - (stamp - self._last_stamp) * later // (lacking + 1)
                rows.append(self._next_row(between, pacer.last))
        for name, message in self._open.items():
            channel = self._heard[name]
            if channel.time_steps:
                channel.row_steps.append(self._row - channel.row)
            channel.value = message.values[name]
            channel.row = self._row
        self._open = {}
        self._last_stamp = stamp
        return [*rows, self._next_row(stamp, pacer.last)]

    def _next_row(self, stamp: int | None, now: Message) -> Row:
        held = (name for name in self.channels if not self._is_silent(name, now))
        row = Row({name: self._heard[name].value for name in held}, stamp, self._label)
        self._row += 1
        return row
