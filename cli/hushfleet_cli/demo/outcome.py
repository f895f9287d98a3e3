"""What the demo measured: the fleet's answers, beside the truth and the same model in plaintext."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from hushfleet.data.recordings import UNLABELLED, Recording, stretches
from hushfleet.job import TrainedModel
from hushfleet.ml import export, training
from hushfleet.release import Release
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import Error
from hushfleet_cli.demo.study import Site, Study


@dataclass(frozen=True)
class Stream:
    """One test device's windows."""

    device: str
    recordings: list[Recording]  # scaled
    truth: Ints
    local: Ints  # as the device printed them
    decrypted: Floats  # the cloud's scores, as the reader got them
    plaintext: Floats  # the same, from PyTorch
    local_scores: Floats  # from PyTorch


@dataclass(frozen=True)
class Outcome:
    study: Study
    folder: Path
    model: TrainedModel
    release: Release
    streams: list[Stream]
    denial: str
    seconds: dict[str, float]

    def joined(self, field: str) -> Floats:
        return np.concatenate([getattr(stream, field) for stream in self.streams])

    def summary(self) -> dict[str, object]:
        truth, decrypted, plaintext = map(self.joined, ("truth", "decrypted", "plaintext"))
        known = truth != UNLABELLED
        return {
            "windows": len(truth),
            "edge_accuracy": float((self.joined("local") == truth)[known].mean()),
            "cloud_accuracy": float((decrypted.argmax(1) == truth)[known].mean()),
            "agreement": float((decrypted.argmax(1) == plaintext.argmax(1)).mean()),
            "max_error": float(np.abs(decrypted - plaintext).max()),
            "seconds": round(sum(self.seconds.values()), 1),
            "denied": self.denial,
        }


def compare(
    release: Release, site: Site, device: str, folder: Path, answers: pl.DataFrame
) -> Stream:
    schema = release.job_config.data
    recordings = [
        r.scaled(release.scaling) for path in site.recordings for r in stretches(path, schema)
    ]
    plain = training.answer(export.network_from(release.job_config, release.weights), recordings)
    printed = msgspec.json.Decoder().decode_lines((folder / f"{device}.out").read_bytes())
    local = np.array([schema.class_names.index(line["label"]) for line in printed])
    decrypted = answers.filter(device=device).select("^score.*$").to_numpy()
    if not len(local) == len(decrypted) == len(plain.labels):
        raise Error(f"{device} has {len(plain.labels)} windows, but {len(decrypted)} were read")
    return Stream(
        device, recordings, plain.labels, local, decrypted, plain.cloud_scores, plain.edge_scores
    )
