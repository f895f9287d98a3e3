"""Training on this machine, with every site's files pooled. It needs no fleet."""

from pathlib import Path

from hushfleet.data.recordings import read_sites
from hushfleet.federation import audit as membership
from hushfleet.federation import pooled
from hushfleet.job import TrainedModel
from hushfleet.ml.config import JobConfig
from hushfleet.support import files
from hushfleet_owner.progress import OnProgress, of_round, tell_of_far_devices


def train(
    job_config: JobConfig, data: Path, out: Path | None, progress: OnProgress
) -> TrainedModel:
    """Train a model, and save it to `out` if that is given."""
    if out:
        files.refuse_existing(out)
    sites = read_sites(data, job_config.data)
    model = pooled.train(job_config, sites, lambda report: progress(of_round(report, job_config)))
    if out:
        files.write(out, model.to_bytes())
    tell_of_far_devices(model, progress)
    return model


def audit(
    job_config: JobConfig, data: Path, epsilon: float | None, progress: OnProgress
) -> list[membership.AttackResult]:
    """Attack a model that was trained without differential privacy, and then one with it."""
    recordings, _ = pooled.pool(job_config, read_sites(data, job_config.data))
    return membership.audit(
        job_config, recordings, lambda report: progress(of_round(report, job_config)), epsilon
    )
