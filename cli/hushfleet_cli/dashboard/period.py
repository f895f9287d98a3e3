"""The range of time that a device's page shows, worked out from its address."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from hushfleet.support.errors import InputError
from hushfleet_reader.episodes import midnight

Span = Literal["hour", "day", "week", "month", "all"]
Link = dict[str, str]  # the part of an address that says what period it shows

_DAYS = {"day": 1, "week": 7, "month": 30}
_SHORTEST = timedelta(milliseconds=100)
_FIRST, _LAST = datetime(800, 1, 1, tzinfo=UTC), datetime(4200, 1, 1, tzinfo=UTC)  # of any record


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime
    span: Span | None = None  # if it is one of the presets
    last_day: date | None = None  # if it is a number of whole local days

    @classmethod
    def between(cls, start: datetime, end: datetime) -> "Period":
        if not (start.tzinfo and end.tzinfo and _FIRST <= start < end <= _LAST):
            raise InputError("that is not a range of time", "Its start must be before its end.")
        start = start.astimezone(UTC)
        return cls(start, max(end.astimezone(UTC), start + _SHORTEST))

    @classmethod
    def around(cls, start: datetime, end: datetime, span: Span | None = None) -> "Period":
        """Return a period that shows these times with some room on both sides."""
        room = max((end - start) / 20, timedelta(seconds=10))
        return cls(start - room, end + room, span)

    @classmethod
    def preset(
        cls, span: Span | None, on: date | None, first: datetime, last: datetime, zone: ZoneInfo
    ) -> "Period":
        """Return the span that ends on a day, or with the data, which runs from first to last.

        With no span, a history of over a day gets a week, and a shorter one is shown whole.
        """
        span = span or ("week" if last - first > timedelta(days=1) else "all")
        if span == "all":
            return cls.around(first, last, span)
        if span == "hour":
            end = last.replace(second=0, microsecond=0) + timedelta(minutes=1)
            return cls(end - timedelta(hours=1), end, span)
        last_day = on or last.astimezone(zone).date()
        if not _FIRST.date() < last_day < _LAST.date():
            raise InputError(f"there can be no data on {last_day}")
        after = last_day + timedelta(1)
        start = midnight(after - timedelta(_DAYS[span]), zone)
        return cls(start, midnight(after, zone), span, last_day)

    @property
    def microseconds(self) -> tuple[int, int]:
        return microseconds(self.start), microseconds(self.end)

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()

    def link(self, moved_by: int = 0) -> Link:
        """Return the address of this period, or of one that is some of its lengths later."""
        if self.last_day and self.span:
            day = self.last_day + moved_by * timedelta(_DAYS[self.span])
            return {"span": self.span, "on": day.isoformat()}
        shift = min(max(moved_by * (self.end - self.start), _FIRST - self.start), _LAST - self.end)
        return {"from": _text(self.start + shift), "to": _text(self.end + shift)}


def microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6)


def _text(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
