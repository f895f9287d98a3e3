"""Searching for the CKKS parameters of the trained model, and keeping them for its release."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hushfleet.support import files
from hushfleet_optim.profile import Profile
from hushfleet_owner import releases
from hushfleet_owner.folder import Owner
from hushfleet_owner.progress import OnProgress, Update

if TYPE_CHECKING:
    from hushfleet_optim.tuner.tuning import Tuned


@dataclass(frozen=True)
class TunedPlan:
    tuned: "Tuned"  # the plan, with its figures and those of the untuned one
    delay_s: float  # from a window to the cloud's answer
    plan_path: Path
    report_path: Path


def tune(
    owner: Owner,
    least: str,
    progress: OnProgress,
    *,
    max_error: float | None = None,
    max_delay: float | None = None,
    max_request: float | None = None,
    max_memory: float | None = None,
    uplink: float | None = None,
    monthly_mb: float | None = None,
    rate: float | None = None,
    security: int = 128,
    profile: Path | str | None = None,
    optimizer: str = "elboa",
    budget: int = 40_000,
    seed: int = 0,
    report: Path | str | None = None,
) -> TunedPlan:
    """Minimise `least` within the limits, and save the plan and an HTML report."""
    model = releases.trained(owner)
    device = Profile.load(profile) if profile else None

    # These take seconds to import, so a wrong path is refused first.
    from hushfleet.ml import cloud_plan, export
    from hushfleet_optim.tuner import Effort, Goal, tune_network
    from hushfleet_optim.tuner.report import page
    from hushfleet_owner import tuned_plan

    network = export.network_from(model.job_config, model.weights)
    rate = rate or model.job_config.data.rate or model.scaling.rate
    windows_per_s = rate and rate / model.job_config.data.hop
    goal = Goal(
        least=least,
        max_delay_s=max_delay,
        max_request_bytes=max_request,
        max_memory_bytes=max_memory,
        uplink_bits_per_s=uplink,
        answers_per_s=windows_per_s,
        monthly_mb=monthly_mb,
    )
    effort = Effort(optimizer, budget, seed, device, progress=lambda text: progress(Update(text)))
    if (max_delay or uplink) and not rate:
        progress(Update("Without --rate, the limits leave out how long a request takes to fill"))
    if max_error is None:
        max_error = cloud_plan.MAX_SCORE_ERROR
    report_path = Path(report or owner.path / "tuning.html")
    with files.drafted(report_path, replace=True) as draft:  # a bad path fails before the search
        tuned = tune_network(network, goal, effort, max_error=max_error, security=security)
        tuned_plan.save(owner.path, network, tuned.plan)
        draft.write_bytes(page(tuned).encode())
    return TunedPlan(
        tuned=tuned,
        delay_s=goal.delay_s(tuned.best.measured),
        plan_path=tuned_plan.path(owner.path),
        report_path=report_path,
    )
