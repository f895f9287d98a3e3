"""Training on this machine, with every site's files pooled. It needs no fleet."""

from pathlib import Path

from hushfleet.data.recordings import read_sites
from hushfleet.federation import audit as membership
from hushfleet.federation import pooled
from hushfleet.job import Start, TrainedModel
from hushfleet.ml import tasks
from hushfleet.ml.config import JobConfig
from hushfleet.ml.job_file import RELEASE, ModelSource
from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_owner import first_model
from hushfleet_owner.progress import OnProgress, Update, of_round, tell_of_far_devices


def train(
    job_config: JobConfig, source: ModelSource, data: Path, out: Path | None, progress: OnProgress
) -> TrainedModel:
    """Train a model, and save it to `out` if that is given."""
    if out:
        files.refuse_existing(out)
    sites = read_sites(data, job_config.data)
    job_config, start = _start(job_config, source)
    model = pooled.train(
        job_config, sites, lambda report: progress(of_round(report, job_config)), start=start
    )
    if out:
        files.write(out, model.to_bytes())
    tell_of_far_devices(model, progress)
    if model.validation and (why := tasks.of(job_config.data).objection(model.validation.score)):
        progress(Update(f"A fleet would withhold this model, since {why}."))
    return model


def audit(
    job_config: JobConfig,
    source: ModelSource,
    data: Path,
    epsilon: float | None,
    progress: OnProgress,
) -> list[membership.AttackResult]:
    """Attack a model that was trained without differential privacy, and then one with it."""
    recordings, _ = pooled.pool(job_config, read_sites(data, job_config.data))
    return membership.audit(
        job_config,
        recordings,
        lambda report: progress(of_round(report, job_config)),
        epsilon,
        lambda config: _start(config, source),
    )


def _start(job_config: JobConfig, source: ModelSource) -> tuple[JobConfig, Start]:
    if isinstance(source.weights, str) and source.weights == RELEASE:
        raise InputError(
            "training on this machine uses no fleet, so it has no release to start from",
            "Set `weights` to a model's file, such as `model` in the owner's folder.",
        )
    return first_model.prepare(job_config, source)
