"""A job's dataset statistics: what each device counts, and what their sum says."""

from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from hushfleet.data.schema import Scaling, Schema
from hushfleet.job import DatasetStatistics, Job
from hushfleet.ml import magnitudes, sampling_rate, tasks
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import InputError, IntegrityError

if TYPE_CHECKING:
    from hushfleet.data.recordings import Recording

# A window with no label teaches only the autoencoder.
UNLABELLED_WORTH = 0.1
# No device counts for more than this many average ones.
MAX_DEVICE_WEIGHT = 4
# No class is weighted more than this many times the commonest.
MAX_CLASS_WEIGHT = 20


def count(recordings: "list[Recording]", schema: Schema) -> Arrays:
    """Count a site's windows: those of each class, and all of them with unlabelled ones less."""
    labels = np.concatenate([recording.windows(schema)[1] for recording in recordings])
    # A forecast's targets are found only in scaled recordings, and nearly every window has one.
    known = tasks.of(schema).classes_of(np.zeros_like(labels) if schema.forecast else labels)
    unlabelled_worth = UNLABELLED_WORTH if schema.label else 1
    return {
        "classes": np.bincount(known, minlength=schema.outputs).astype(np.float64),
        "examples": np.array([len(known) + unlabelled_worth * (len(labels) - len(known))]),
        "rates": sampling_rate.vote(recordings),
    }


def conclude(total: Arrays, devices: int, job: Job) -> DatasetStatistics:
    """Return the statistics that follow from the sum of this many devices' counts."""
    schema = job.job_config.data
    counts = total["classes"] if schema.label else np.ones(1)
    if not counts.any():
        raise InputError(
            f"no recording has a label in a column {schema.label!r} or in a label file",
            "Check the job's `label`.",
        )
    # Rare classes count for more, and the average window's weight stays 1.
    weights = (counts.max() / np.maximum(counts, 1)) ** job.job_config.training.balance
    weights = np.minimum(weights, MAX_CLASS_WEIGHT)
    scaling = Scaling.from_moments(total["moments"], regression=schema.regression)
    if not job.scaling:
        scaling = replace(scaling, rate=sampling_rate.elected(total["rates"]))
    elif job.job_config.model.encoder:  # its readings are scaled as they were, and its label anew
        scaling = job.scaling.with_label_of(scaling)
    else:
        scaling = job.scaling
    return DatasetStatistics(
        scaling=scaling,
        class_weights=tuple((weights * counts.sum() / (weights @ counts)).tolist()),
        mean_examples=float(total["examples"][0]) / devices,
        far_devices=int(total["far"][0]),
    )


def declared_magnitudes(schema: Schema) -> magnitudes.Typical:
    """Return the magnitudes of the declared ranges, for a private job, which has no vote."""
    sizes = np.hypot(*Scaling.from_ranges(schema).columns(regression=schema.regression))
    return magnitudes.typical(magnitudes.votes(magnitudes.of(sizes)))


def checked(sent: DatasetStatistics | None, job: Job) -> DatasetStatistics:
    """Return the statistics that a device trains with, having checked those that the cloud sent.

    The cloud sees whether a device answers, so nothing that passes may fail on some readings only.
    """
    schema = job.job_config.data
    if job.job_config.is_private:
        # A mean number of examples, if the cloud could name one, would draw out this site's.
        return DatasetStatistics(job.scaling or Scaling.from_ranges(schema))
    if not (
        sent
        and len(sent.scaling.mean) == len(sent.scaling.deviation) == len(schema.channels)
        and len(sent.class_weights) == schema.outputs
        and (sent.mean_examples or 0) > 0
    ):
        raise IntegrityError("the statistics that were sent do not fit the job")
    return replace(sent, scaling=job.scaling or sent.scaling)


def weight(counted: Arrays, statistics: DatasetStatistics) -> float:
    """Return a device's weight in the average of updates, from 0 to 1."""
    if not statistics.mean_examples:
        return 1
    return min(1, float(counted["examples"][0]) / (MAX_DEVICE_WEIGHT * statistics.mean_examples))
