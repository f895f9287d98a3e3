"""What the GANs learn: a mixture whose modes are known, and windows of sensor readings."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hushfleet.data.schema import Scaling, moments
from hushfleet.data.tables import find_tables, read_table
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError

# Two rings of eight modes. The condition names only the ring, so a generator can still collapse.
_ANGLES = np.arange(8) * np.pi / 4
MODES = np.concatenate([r * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)] for r in (1, 2)])
DEVIATION = 0.05

WINDOW = 16
MAX_CHANNELS = 64
MAX_CONDITIONS = 64
MIN_WINDOWS = 100


@dataclass(frozen=True)
class Samples:
    values: Floats  # [sample, value]
    conditions: Ints

    def __getitem__(self, which: Ints) -> "Samples":
        return Samples(self.values[which], self.conditions[which])

    def matching(self, conditions: Ints, rng: np.random.Generator) -> Floats:
        """A random sample of each of these conditions."""
        order = self.conditions.argsort()
        counts = np.bincount(self.conditions)
        firsts = counts.cumsum() - counts
        chosen: Ints = order[firsts[conditions] + rng.integers(counts[conditions])]
        return self.values[chosen]


@dataclass(frozen=True)
class Split:
    training: Samples
    validation: Samples
    test: Samples


def mixture() -> Split:
    rng = np.random.default_rng(0)

    def draw(count: int) -> Samples:
        modes = rng.integers(len(MODES), size=count)
        values = rng.normal(MODES[modes], DEVIATION)
        return Samples(values.astype(np.float32), modes // len(_ANGLES))

    return Split(draw(8000), draw(2000), draw(2000))


def coverage(values: Floats) -> tuple[int, float]:
    """The modes that get a quarter of their due, and the share of samples that are on any mode."""
    near = np.linalg.norm(values[:, None] - MODES, axis=2) < 3 * DEVIATION
    return int((near.mean(0) >= 1 / 4 / len(MODES)).sum()), float(near.any(1).mean())


def windows(path: Path) -> Split:
    """Windows that do not overlap. The last column is the condition, if it is text.

    Of each condition's windows, in the order of the files, the first 60% train, the next 20%
    validate and the rest test.
    """
    tables = [read_table(file) for file in find_tables(path)]
    first = tables[0].describe()
    channels = [column.name for column in first if column.kind == "number"]
    label = first[-1].name if first[-1].kind == "text" else None
    if not 1 <= len(channels) <= MAX_CHANNELS:
        raise InputError(f"{tables[0].path} must have 1 to {MAX_CHANNELS} columns of readings")
    cut = []
    names = list[str]()
    for table in tables:
        count = len(table) // WINDOW
        cut.append(table.numbers(channels)[: count * WINDOW].reshape(count, WINDOW, len(channels)))
        middles = table.labels(label).fill_null("")[WINDOW // 2 :: WINDOW] if label else None
        names += [""] * count if middles is None else middles.to_list()[:count]
    kinds, conditions, counts = np.unique(names, return_inverse=True, return_counts=True)
    if len(names) < MIN_WINDOWS or len(kinds) > MAX_CONDITIONS or counts.min() < 5:
        raise InputError(
            f"{path} gives {len(names)} windows of {WINDOW} rows, under {len(kinds)} labels",
            f"It takes {MIN_WINDOWS} windows, at most {MAX_CONDITIONS} labels, and 5 windows "
            "of each label.",
        )
    place = np.empty(len(names))
    for condition, count in enumerate(counts):
        place[conditions == condition] = np.arange(count) / count
    part = np.digitize(place, [0.6, 0.8])
    rows = np.concatenate(cut)
    scaling = Scaling.from_moments(moments([rows[part == 0].reshape(-1, len(channels))]))
    everything = Samples(scaling.apply(rows).transpose(0, 2, 1).reshape(len(rows), -1), conditions)
    return Split(*(everything[np.flatnonzero(part == index)] for index in range(3)))
