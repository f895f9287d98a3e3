"""What an experiment is given, and what it gives back."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from hushfleet.support.errors import InputError

T = TypeVar("T")
Cell = str | float | None
Row = Mapping[str, Cell]


@dataclass(frozen=True)
class Setup:
    """What an experiment is asked to run on, and how thoroughly."""

    data: Path | None  # what the user named
    shipped: Path  # the shoulder recordings
    quick: bool = False
    progress: Callable[[str], None] = lambda _: None

    def size(self, full: T, quick: T) -> T:
        """Return the first value for a full run, and the second for a quick one."""
        return quick if self.quick else full

    def find(self, *places: str) -> list[Path]:
        """Return the file that the user named or, in their folder, the first pattern's matches."""
        if self.data is None:
            return []
        if not self.data.exists():
            raise InputError(f"{self.data} does not exist")
        if not self.data.is_dir():
            return [self.data]
        for place in places:
            found = sorted(self.data.glob(place))
            if visible := [path for path in found if not path.name.startswith(".")]:
                return visible
        raise InputError(
            f"{self.data} holds nothing that this paper can use",
            f"Name a file, or a folder with {' or '.join(places)}.",
        )


class PaperComparison(msgspec.Struct, frozen=True):
    """One of a paper's figures, beside ours."""

    measure: str
    paper: Cell  # None where the paper has no figure for it
    ours: Cell


@dataclass(frozen=True)
class Section:
    """A part of a report, with a table and a plot if it has them."""

    title: str
    text: str
    rows: Sequence[Row] = ()
    plot: str = ""  # from pages.svg


@dataclass(frozen=True)
class Findings:
    """All that one experiment reports."""

    title: str
    data: str  # what it ran on
    comparisons: Sequence[PaperComparison]
    sections: Sequence[Section]
    readings: Sequence[str]  # what we chose where the paper is unclear or at odds with itself


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Do the work, and return its result and its seconds of processor time."""
    began = time.process_time()
    result = work()
    return result, time.process_time() - began
