"""What the demo measured: the fleet's answers, beside the truth and the same model in plaintext."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from hushfleet.data.recordings import UNLABELLED, Recording
from hushfleet.job import TrainedModel
from hushfleet.ml import export, training
from hushfleet.release import Release
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import Error
from hushfleet_cli.demo.question import LaterAnswer
from hushfleet_cli.demo.study import Study


@dataclass(frozen=True)
class Stream:
    """The windows of one test device that the cloud answered."""

    device: str
    recordings: list[Recording]  # scaled
    truth: Ints
    local: Ints  # as the device printed them
    decrypted: Floats  # the cloud's scores, as the reader got them
    plaintext: Floats  # the same, from PyTorch
    local_scores: Floats  # from PyTorch
    left_out: int  # windows with a fault of the sensor, or with one in their context


@dataclass(frozen=True)
class Minutes:
    device: str
    answer: str
    true: float
    read: float


@dataclass(frozen=True)
class Outcome:
    study: Study
    folder: Path
    model: TrainedModel
    release: Release
    streams: list[Stream]
    minutes_read: pl.DataFrame  # from `Reader.minutes`
    denial: str
    later: LaterAnswer | None  # to a new question of the stored history
    seconds: dict[str, float]

    def joined(self, field: str) -> Floats:
        return np.concatenate([getattr(stream, field) for stream in self.streams])

    def minutes(self) -> list[Minutes]:
        """Return each test device's time in each class: the truth, and what the reader got."""
        rows_a_minute = 60 * self.study.rate(self.release.rate)
        found = []
        for stream in self.streams:
            labels = np.concatenate([recording.labels for recording in stream.recordings])
            own = self.minutes_read.filter(device=stream.device)
            for index, name in enumerate(self.release.job_config.data.class_names):
                true = int((labels == index).sum()) / rows_a_minute
                read = float(own.filter(answer=name)["minutes"].sum())
                found.append(Minutes(stream.device, name, round(true, 3), round(read, 3)))
        return found

    def summary(self) -> dict[str, object]:
        truth, decrypted, plaintext = map(self.joined, ("truth", "decrypted", "plaintext"))
        known = truth != UNLABELLED
        return {
            "windows": len(truth),
            "left_out": sum(stream.left_out for stream in self.streams),
            "edge_accuracy": float((self.joined("local") == truth)[known].mean()),
            "cloud_accuracy": float((decrypted.argmax(1) == truth)[known].mean()),
            "agreement": float((decrypted.argmax(1) == plaintext.argmax(1)).mean()),
            "max_error": float(np.abs(decrypted - plaintext).max()),
            "minutes": self.minutes(),
            "seconds": round(sum(self.seconds.values()), 1),
            "denied": self.denial,
            "later": self.later,
        }


def compare(
    release: Release, replayed: list[Recording], device: str, folder: Path, answers: pl.DataFrame
) -> Stream:
    schema = release.job_config.data
    recordings = [recording.scaled(release.scaling) for recording in replayed]
    plain = training.answer(export.network_from(release.job_config, release.weights), recordings)
    printed = msgspec.json.Decoder().decode_lines((folder / f"{device}.out").read_bytes())
    rows = answers.filter(device=device)
    if not len(printed) == len(rows) == len(plain.labels):
        raise Error(f"{device} has {len(plain.labels)} windows, but {len(rows)} were read")
    by_cloud = (rows["by"] == "cloud").to_numpy()
    labels = itertools.compress((line["label"] for line in printed), by_cloud)
    return Stream(
        device=device,
        recordings=recordings,
        truth=plain.labels[by_cloud],
        local=np.array([*map(schema.class_names.index, labels)], np.int64),
        decrypted=rows.filter(by_cloud).select("^score.*$").to_numpy(),
        plaintext=plain.cloud_scores[by_cloud],
        local_scores=plain.edge_scores[by_cloud],
        left_out=int((~by_cloud).sum()),
    )
