"""A site's data, as a job uses it. This needs no torch, so a mistake in a job shows quickly."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hushfleet.data.recordings import Recording, find_recordings, hold_out, read_recordings
from hushfleet.data.tables import read_pieces
from hushfleet.federation import dataset_statistics
from hushfleet.federation.contribution import declining_unsummable
from hushfleet.job import Declined, Fault
from hushfleet.ml import glitches
from hushfleet.ml.column_profile import ColumnProfile
from hushfleet.ml.config import MAX_DEVICES, JobConfig
from hushfleet.ml.magnitudes import Typical
from hushfleet.secagg import masking
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalDataset:
    """A site's recordings, split for training and validation, and what it has counted in them."""

    training: list[Recording]
    validation: list[Recording]
    counts: Arrays
    profile: ColumnProfile  # of the training part

    @classmethod
    def read(cls, path: Path, job_config: JobConfig) -> Self:
        """Read a site's files.

        A missing column gets a fault code of its own. The owner wrote the columns' names, so that
        reveals nothing of the data.
        """
        try:
            return cls.of(read_recordings(path, job_config.data), job_config)
        except InputError:
            for file in find_recordings(path):
                table = next(read_pieces(file, job_config.data.read))
                for code, name in enumerate(job_config.data.channels, Fault.NO_COLUMN):
                    try:
                        table.column(name)
                    except InputError as error:
                        raise Declined(code, error.fault, error.hint) from None
            raise

    @classmethod
    def of(cls, recordings: list[Recording], job_config: JobConfig) -> Self:
        schema = job_config.data
        kept = recordings
        held: list[Recording] = []
        # Under differential privacy, no example may change how another is used.
        if not job_config.is_private:
            sound = without_wild_labels(recordings) if schema.regression else recordings
            kept, held = hold_out(sound, schema, job_config.training.validation)
        if not kept:
            raise InputError("nothing is left to train on", "Shorten the window, or validate less.")
        counts = dataset_statistics.count(kept, schema)
        if schema.label and not counts["classes"].any():
            fault = f"no recording has a label in a column {schema.label!r} or a label file"
            if job_config.is_private:  # no count would tell the owner of a misspelt column
                raise Declined(Fault.NO_COLUMN + len(schema.channels), fault)
            log.warning("%s, so only the autoencoder learns here", fault)
        # In order of name, recordings with one label would follow each other.
        order = np.random.default_rng(0).permutation(len(held))
        return cls(
            training=kept,
            validation=[held[index] for index in order],
            counts=counts,
            profile=ColumnProfile.of(kept, schema),
        )

    def votes(self) -> Arrays:
        """Return the site's part of the job's first sum.

        Readings too large to add up are refused here. In the next sum, a refusal would depend on
        the magnitudes that the cloud chose to send.
        """
        with declining_unsummable():
            masking.encode({"moments": self.profile.moments}, MAX_DEVICES)
        return {"votes": self.profile.votes()}

    def statistics(self, typical: Typical) -> Arrays:
        """Return the site's part of the sum that gives the dataset statistics."""
        return self.counts | self.profile.statistics(typical)


def without_wild_labels(recordings: list[Recording]) -> list[Recording]:
    """Leave a regression's glitched rows unlabelled. Unlike a reading, a label is never clipped."""
    labels = np.concatenate([recording.labels for recording in recordings])
    wild = glitches.find(labels)
    if not wild.any():
        return recordings
    log.warning("%d labels lie wildly beyond the others, and are left out", wild.sum())
    ends = np.cumsum([len(recording) for recording in recordings])
    parts = np.split(np.where(wild, np.nan, labels), ends[:-1])
    return [Recording(r.rows, part, r.rate) for r, part in zip(recordings, parts, strict=True)]
