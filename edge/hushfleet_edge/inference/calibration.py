"""Taking a device's own baseline from its first rows, and keeping it."""

import logging
import math
from pathlib import Path

import numpy as np

from hushfleet.data.schema import Schema
from hushfleet.ml.normal import Baseline, fewest_rows
from hushfleet.support import files
from hushfleet.support.arrays import Bools, Floats
from hushfleet.support.errors import StorageError
from hushfleet_edge.health import warn
from hushfleet_edge.storage import ABFile

# Unless the settings say otherwise, a release with no label takes a baseline of this length.
_USUAL_WINDOWS = 1024
_MOST_USUAL_ROWS = 2**16
_REQUEST_FILE = "take-baseline"

log = logging.getLogger(__name__)


def ask_for_new_baseline(state_folder: Path) -> None:
    """Have the agent that holds this folder take a new baseline, now or when it next starts."""
    files.write(state_folder / _REQUEST_FILE, b"", replace=True)


class Calibration:
    """One release's use of the device's baseline. `baseline` is None while the fleet's serves.

    A release with a label is compared with the fleet's baseline, which has seen every class, until
    `baseline_rows` or a request asks for the device's own.
    """

    def __init__(self, schema: Schema, baseline_rows: int | None, state_folder: Path) -> None:
        self._schema = schema
        self._file = ABFile(state_folder / "baseline")
        self._request = state_folder / _REQUEST_FILE
        usual = min(_USUAL_WINDOWS * schema.hop, _MOST_USUAL_ROWS)
        self._length = max(baseline_rows or usual, fewest_rows(schema))
        self._rows = list[Floats]()
        self._rows_wanted = 0
        # Whether the user has said that the rows being taken are normal, and so no anomaly.
        self.vouched_for = False

        saved = self._file.read()
        stored = Baseline.from_bytes(saved, str(self._file.path)) if saved else None
        self.baseline = stored if stored and stored.fits(schema) else None
        if not self.baseline and (baseline_rows or stored or not schema.label):
            self._begin(vouched_for=bool(baseline_rows))
        self.look_for_request()

    def suits(self, schema: Schema) -> bool:
        """Return whether it can go on as it is, under a new release with this schema."""
        ours, theirs = (
            (each.channels, each.window, bool(each.label)) for each in (self._schema, schema)
        )
        return ours == theirs

    @property
    def windows_wanted(self) -> int:
        """How many more trusted windows complete the baseline, or 0 if none is being taken."""
        overlap = 0 if self._rows else self._schema.window - self._schema.hop
        return max(0, math.ceil((self._rows_wanted - overlap) / self._schema.hop))

    def look_for_request(self) -> None:
        """Begin a new baseline if one was asked for. A restart before it is whole begins again."""
        if not self.vouched_for and self._request.exists():
            self._begin(vouched_for=True)

    def take(self, rows: Floats, trusted: Bools) -> Baseline | None:
        """Learn from the trusted windows in these rows. Return the baseline once it is whole."""
        window, hop = self._schema.window, self._schema.hop
        for start in np.flatnonzero(trusted) * hop:
            new_rows = rows[start + (window - hop if self._rows else 0) : start + window]
            self._rows.append(new_rows.copy())
            self._rows_wanted -= len(new_rows)
        if self._rows_wanted > 0:
            return None
        self.baseline = Baseline.of_device(self._schema, np.concatenate(self._rows))
        self._rows = []
        self._rows_wanted = 0
        try:
            self._file.write(self.baseline.to_bytes())
        except StorageError as error:
            warn(error)
        if self.vouched_for:
            self._request.unlink(missing_ok=True)
        self.vouched_for = False
        log.info("the baseline is taken")
        return self.baseline

    def _begin(self, *, vouched_for: bool) -> None:
        log.info("taking the next %s sound rows as this device's baseline", f"{self._length:,}")
        self._rows = []
        self._rows_wanted = self._length
        self.vouched_for = vouched_for
