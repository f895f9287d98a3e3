"""Recordings as a model reads them: at its rate, scaled, and with its task's targets."""

from hushfleet.data.recordings import Recording
from hushfleet.data.schema import Scaling, Schema
from hushfleet.ml import tasks


def prepared(recordings: list[Recording], scaling: Scaling, schema: Schema) -> list[Recording]:
    """Return the recordings as the model reads them, without those too short for a window."""
    resampled = (recording.at_rate(scaling.rate) for recording in recordings)
    return [with_targets(each, scaling, schema) for each in resampled if len(each) >= schema.window]


def with_targets(recording: Recording, scaling: Scaling, schema: Schema) -> Recording:
    """Return a recording scaled, with the labels that the model is to give."""
    scaled = recording.scaled(scaling)
    return Recording(scaled.rows, tasks.of(schema).targets(scaled.rows, scaled.labels))
