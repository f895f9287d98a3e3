"""A model's answers as a reader gets them: from real agents, through a real cloud, decrypted."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hushfleet.job import TrainedModel
from hushfleet_owner import releases
from support import Fleet


@dataclass(frozen=True)
class Stream:
    """The recordings that one device replays, and those that it personalises on."""

    files: Sequence[Path]
    personal: Path | None = None


def answers(model: TrainedModel, streams: Sequence[Stream]) -> list[pl.DataFrame]:
    """Return the rows of `read` for each stream, with the device's own answers as `local`."""
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        releases.release(fleet.owner, model=model)
        reader = fleet.grant("reader", "role:physio", "site:test")
        frames = []
        for index, stream in enumerate(streams):
            settings = {"source": {"files": [str(file.resolve()) for file in stream.files]}}
            if stream.personal:
                settings["personalise"] = {"data": str(stream.personal)}
            fleet.enroll(name := f"pi{index}", **settings)
            local = pl.Series("local", [answer["label"] for answer in fleet.replay(name)])
            frames.append(reader.answers([name]).sort("window").with_columns(local))
        return frames
