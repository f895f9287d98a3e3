"""What a user can tell the reader, where a file does not say it."""

import re
import zoneinfo
from typing import Annotated, Literal

import msgspec

from hushfleet.support.errors import InputError
from hushfleet.support.formats import Versioned

Mark = Literal[".", ","]
TimeUnit = Literal["s", "ms", "us", "ns", "excel"]


class ReadOptions(Versioned, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """How to read a file. Each field is a TOML key and a command-line flag.

    None means that the file itself must show it.
    """

    missing: tuple[str | float, ...] = ()  # beside the usual ones, such as -200 or "chol=0"
    decimal: Mark | None = None
    separator: Literal[",", ";", "\t", "|", " "] | None = None
    header: bool | None = None
    skip: Annotated[int, msgspec.Meta(ge=0, le=10_000)] | None = None  # lines above the table
    columns: tuple[str, ...] = ()  # the names, where there is no header
    sheet: str | None = None
    time: str | tuple[str, ...] | None = None  # a column, a date and a time column, or [] for none
    time_unit: TimeUnit | None = None  # of a time column that holds numbers
    time_zone: str = "UTC"  # of timestamps that name none
    day_first: bool | None = None
    pivot: bool = True  # whether a file with several sensors in one column gets a column for each

    def __post_init__(self) -> None:
        if isinstance(self.time, tuple) and len(self.time) > 2:
            raise InputError("time names more than a date column and a time column")
        if self.time_zone != "UTC":
            try:
                zoneinfo.ZoneInfo(self.time_zone)
            except (KeyError, ValueError, OSError):
                raise InputError(
                    f"there is no time zone {self.time_zone!r}", "Use a name like Europe/London."
                ) from None

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time or ()

    @property
    def missing_columns(self) -> list[str]:
        """The columns with missing values of their own, for checking that they exist."""
        return list(filter(None, self.missing_by_column()))

    def missing_by_column(self) -> dict[str, list[str]]:
        """Return the declared missing values by column. Those for every column are under "".

        An entry such as <=LOD has no name before its =, so it is for every column.
        """
        found = dict[str, list[str]]()
        for entry in map(str, self.missing):
            column, _, value = entry.rpartition("=")
            column, value = (column, value) if re.search(r"\w", column) else ("", entry)
            found.setdefault(column.strip(), []).append(value.strip())
        return found


DEFAULTS = ReadOptions()


class Ambiguous(InputError):
    """The input can be read in two ways. More of it, or a setting, would tell which."""


def setting(name: str, *choices: str) -> str:
    """Return a hint that names a setting both as a TOML key and as a flag."""
    return f"Set read.{name} (--{name.replace('_', '-')}) to {' or '.join(choices)}."
