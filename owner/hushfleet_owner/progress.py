"""How long calls tell their caller what they are doing."""

from collections.abc import Callable
from dataclasses import dataclass

from hushfleet.job import STATISTICS, RoundReport, Suspect, TrainedModel
from hushfleet.ml import tasks
from hushfleet.ml.config import JobConfig


@dataclass(frozen=True)
class Update:
    """One step of a long call. It prints as its text, so `print` will do as a callback."""

    text: str
    round: RoundReport | None = None  # if the step is the end of a round of training

    def __str__(self) -> str:
        return self.text


OnProgress = Callable[[Update], None]


def ignore(update: Update) -> None:
    """The callback of a caller who wants no progress."""


def of_round(report: RoundReport, job_config: JobConfig) -> Update:
    """Describe a round of training that has ended."""
    special = {0: "lost, and the model is unchanged", 1: "pooled"}
    who = special.get(report.devices, f"{report.devices} devices")
    text = f"Round {report.number}/{job_config.training.rounds}: {who}"
    if report.edge_accuracy is not None and report.cloud_accuracy is not None:
        scores = tasks.of(job_config.data).in_words(report.edge_accuracy, report.cloud_accuracy)
        text += f", from {scores}"
    return Update(text, round=report)


def of_suspect(suspect: Suspect, job_config: JobConfig) -> Update:
    """Name the devices of a bucket whose sum was left out or cut down."""
    where = f"Round {suspect.number}"
    if suspect.number <= STATISTICS:
        where = "Statistics"
    elif suspect.number > job_config.training.rounds:
        where = "Validation"
    return Update(f"{where}: {suspect.described()}.")


def tell_of_common_suspects(model: TrainedModel, progress: OnProgress) -> None:
    """Name the devices that several different suspect buckets all had."""
    named = {frozenset(suspect.devices) for suspect in model.suspects}
    if len(named) > 1 and (common := frozenset.intersection(*named)):
        progress(Update(f"Every suspect sum had {', '.join(map(repr, sorted(common)))} in it."))


def tell_of_far_devices(model: TrainedModel, progress: OnProgress) -> None:
    if count := model.far_devices:
        devices = "1 device has" if count == 1 else f"{count} devices have"
        progress(
            Update(
                f"{devices} data far from the fleet's, perhaps in other units, and may answer "
                "wrongly. Each one's log names the channels."
            )
        )
