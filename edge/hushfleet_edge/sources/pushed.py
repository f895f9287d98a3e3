"""Readings that a program hands to `hf.Agent`, from a thread of its own."""

import contextlib
import queue
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hushfleet.data.names import find_columns
from hushfleet.data.readings import blank_missing
from hushfleet.data.stream import Rows
from hushfleet.data.timestamps import RepeatedHour
from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.sources.arrays import named_rows
from hushfleet_edge.sources.base import READ_TIMEOUT_S, ColumnSelection, Source
from hushfleet_edge.sources.readings import Arrival, Origin, Readings

Answer = TypeVar("Answer")

# A large push is read this many values at a time, so that requests are queued as they fill.
_SLICE_VALUES = 2**16


@dataclass(frozen=True)
class _Slice(Generic[Answer]):
    columns: tuple[str, ...]
    rows: Rows
    arrival: Arrival
    answers: Future[list[Answer]]


class PushSource(Source, Generic[Answer]):
    """The program's thread calls `push`, and the agent's calls `read` and then `reply`.

    So the agent's state changes in one thread only, which Ctrl-C does not interrupt.
    """

    def __init__(self, clock: Clock) -> None:
        self.ended = False
        self._clock = clock
        self._origin = Origin("push")
        self._next_row = 0
        self._columns: tuple[str, ...] = ()  # of the last rows that were read
        self._waiting = queue.SimpleQueue[_Slice[Answer]]()
        self._unanswered: _Slice[Answer] | None = None
        self._refusal: BaseException | None = None

    def push(self, rows: Any, times: Any, array_columns: tuple[str, ...]) -> list[Answer]:
        """Hand rows to the agent's thread, and wait for their answers."""
        arrival = Arrival.at(self._clock)
        columns, checked = named_rows(
            rows,
            times,
            array_columns=array_columns,
            selection=self._selection,
            repeated_hour=self._repeated_hour,
        )
        answers = list[Answer]()
        size = max(1, _SLICE_VALUES // len(columns))
        for start in range(0, len(checked), size):
            part = slice(start, start + size)
            some_times = None if checked.times is None else checked.times[part]
            some = Rows(checked.values[part], some_times)
            reply = Future[list[Answer]]()
            self._waiting.put(_Slice(columns, some, arrival, reply))
            self._refuse_waiting()
            answers += reply.result()
        return answers

    def check(self, selection: ColumnSelection) -> None:
        if self._columns:
            find_columns(selection.channels, self._columns)

    def select(self, selection: ColumnSelection) -> None:
        self._selection = selection
        self._repeated_hour = RepeatedHour(selection.options.time_zone)

    def read(self) -> Readings | None:
        try:
            pushed = self._waiting.get(timeout=READ_TIMEOUT_S)
        except queue.Empty:
            return None
        self._unanswered = pushed
        try:
            rows = self._selected(pushed)
        except InputError as error:
            self._unanswered = None
            pushed.answers.set_exception(error)
            return None
        self._columns = pushed.columns
        readings = Readings.of(
            rows,
            origin=self._origin,
            first_row=self._next_row,
            channels=self._selection.channels,
            arrival=pushed.arrival,
        )
        self._next_row = readings.next_row
        return readings

    def reply(self, answers: list[Answer]) -> None:
        """Give the answers to the last rows that were read to whoever pushed them."""
        if self._unanswered:
            self._unanswered.answers.set_result(answers)
        self._unanswered = None

    def refuse(self, error: BaseException) -> None:
        """Make every push raise this error from now on, since the agent's thread is ending."""
        self._refusal = error
        if self._unanswered:
            self._unanswered.answers.set_exception(error)
        self._refuse_waiting()

    def _refuse_waiting(self) -> None:
        if self._refusal:
            with contextlib.suppress(queue.Empty):
                while True:
                    self._waiting.get_nowait().answers.set_exception(self._refusal)

    def _selected(self, pushed: _Slice[Answer]) -> Rows:
        """Return the selected columns, with NaN for the numbers that the job declares missing."""
        values = pushed.rows.values
        if pushed.columns != self._selection.channels:
            names = find_columns(self._selection.channels, pushed.columns)
            values = values[:, [pushed.columns.index(name) for name in names]]
        blank_missing(values, self._selection.channels, self._selection.options)
        return Rows(values, pushed.rows.times)
