"""Refitting a release's last layer on the device's own labelled recordings.

Nothing of it leaves the device but the answers. Reading recordings takes libraries that the agent
does not otherwise load, so a child process does the work, and the result is kept on the card.
"""

import contextlib
import logging
import math
from pathlib import Path

import numpy as np

from hushfleet.ml import personal
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet.support import files, processes
from hushfleet.support.errors import Error, InputError
from hushfleet.support.formats import Document
from hushfleet.support.hashing import digest
from hushfleet_edge.settings import DeviceSettings

_WINDOWS_AT_ONCE = 256
MAX_WINDOWS = 20_000  # beyond this, they are thinned evenly

log = logging.getLogger(__name__)


class PersonalLayer(Document, frozen=True):
    KIND = "personal layer"

    made_from: bytes  # a digest of the release's latents, and of the recordings' sizes and times
    correction: list[list[float]]  # empty if the fleet's layer validated as well
    report: str


def head_for(release: Release, settings: DeviceSettings) -> personal.PersonalHead | None:
    """Return the device's own last layer, or None if it is to use the release's.

    A fault is only logged, since the fleet's answers are better than none.
    """
    if not (settings.personalise and release.job_config.data.label):
        return None
    path = settings.state_folder / "personal-layer"
    try:
        layer = _stored_or_fitted(release, settings.personalise.data, path)
    except (Error, OSError) as error:
        log.error("release %d is not personalised: %s", release.version, error)
        return None
    log.info("release %d: %s", release.version, layer.report)
    if not layer.correction:
        return None
    schema = release.job_config.data
    smooths = bool(schema.classes) and not schema.is_table
    return personal.PersonalHead(np.array(layer.correction, np.float32), smooths=smooths)


def _stored_or_fitted(release: Release, data: Path, path: Path) -> PersonalLayer:
    found = sorted(data.rglob("*")) if data.is_dir() else [data, *data.parent.glob("*.labels.csv")]
    stamps = [repr((file, file.stat().st_size, file.stat().st_mtime_ns)).encode() for file in found]
    made_from = digest(release.latents_id, repr(release.job_config.data).encode(), *stamps)
    with contextlib.suppress(Error):  # it is absent or damaged, and is made again
        if (stored := PersonalLayer.load(path)).made_from == made_from:
            return stored
    with processes.Child() as child:
        layer = child.submit(fit, release, data, made_from).result()
    files.write(path, layer.to_bytes(), replace=True)
    return layer


def fit(release: Release, data: Path, made_from: bytes) -> PersonalLayer:
    schema = release.job_config.data
    examples = _examples(release, data)
    refit = personal.refit(examples, overlapping=not schema.is_table)
    chosen = "this device's own" if refit.is_better else "the fleet's"
    report = (
        f"{chosen} last layer is used. On {len(examples.labels)} labelled windows, the fleet's "
        f"has an error of {refit.fleet_error:.3f}, and a refitted one {refit.personal_error:.3f}."
    )
    return PersonalLayer(made_from, refit.correction.tolist() if refit.is_better else [], report)


def _examples(release: Release, data: Path) -> personal.Examples:
    """Run the device stage on the labelled windows of the recordings."""
    from hushfleet.data.recordings import labelled, read_recordings
    from hushfleet.ml.preparation import prepared

    schema = release.job_config.data
    recordings = prepared(read_recordings(data, schema), release.scaling, schema)
    stage = DeviceStage(release.device_stage)
    parts = []
    for recording in recordings:
        windows, labels = recording.windows(schema)
        known = np.flatnonzero(labelled(labels))
        for first in range(0, len(known), _WINDOWS_AT_ONCE):
            some = known[first : first + _WINDOWS_AT_ONCE]
            parts.append((*stage(windows[some]), labels[some]))
    if (count := sum(len(labels) for *_, labels in parts)) < personal.FEWEST_WINDOWS:
        raise InputError(
            f"{data} has {count} windows with a label, and {personal.FEWEST_WINDOWS} are needed"
        )
    stride = math.ceil(count / MAX_WINDOWS)
    return personal.Examples(*(np.concatenate(each)[::stride] for each in zip(*parts, strict=True)))
