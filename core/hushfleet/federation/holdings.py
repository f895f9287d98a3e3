"""A site's data, as a job uses it. This needs no torch, so a mistake in a job shows quickly."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hushfleet.data.recordings import Recording, find_recordings, hold_out, read_recordings
from hushfleet.data.tables import read_pieces
from hushfleet.errors import InputError
from hushfleet.federation import census
from hushfleet.federation.job import Declined, Fault
from hushfleet.federation.masking import Arrays
from hushfleet.models.settings import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Holdings:
    training: list[Recording]
    validation: list[Recording]
    statistics: Arrays

    @classmethod
    def read(cls, path: Path, recipe: Recipe) -> Self:
        """The owner wrote the columns' names, so a device may say which of them it lacks."""
        try:
            return cls.of(read_recordings(path, recipe.data), recipe)
        except InputError:
            for file in find_recordings(path):
                table = next(read_pieces(file, recipe.data.read))
                for code, name in enumerate(recipe.data.channels, Fault.NO_COLUMN):
                    try:
                        table.column(name)
                    except InputError as error:
                        raise Declined(code, error.fault, error.hint) from None
            raise

    @classmethod
    def of(cls, recordings: list[Recording], recipe: Recipe) -> Self:
        schema, kept, held = recipe.data, recordings, list[Recording]()
        if not recipe.privacy.epsilon:
            kept, held = hold_out(recordings, schema, recipe.training.validation)
        if not kept:
            raise InputError("nothing is left to train on", "Shorten the window, or validate less.")
        statistics = census.count(kept, schema)
        if not statistics["classes"].any():
            fault = f"no recording has a label in a column {schema.label!r} or a label file"
            if recipe.privacy.epsilon:  # no count would tell the owner of a misspelt column
                raise Declined(Fault.NO_COLUMN + len(schema.channels), fault)
            log.warning("%s, so only the autoencoder learns here", fault)
        # In order of name, recordings with one label would follow each other.
        order = np.random.default_rng(0).permutation(len(held))
        return cls(kept, [held[index] for index in order], statistics)
