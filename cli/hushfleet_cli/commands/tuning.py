"""Choosing encryption parameters."""

import re
from pathlib import Path

import click

from hushfleet_cli import options, output

_THOUSANDS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


class _Amount(click.ParamType):  # type: ignore[type-arg]
    """A positive number, with one of some units."""

    def __init__(self, name: str, example: str, units: dict[str, float]) -> None:
        self.name, self._example, self._units = name, example, units

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?([a-z/]*)", value.strip().lower())
        if not found or found[2] not in self._units or not float(found[1]):
            self.fail(f"{value!r} is not a {self.name}, such as {self._example}", param, ctx)
        return float(found[1]) * self._units[found[2]]


_DURATION = _Amount(
    "duration", "90s or 5min", {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
)
_FREQUENCY = _Amount("frequency", "50Hz", {"": 1, "hz": 1, "khz": 1e3})
_SPEED = _Amount(
    "speed",
    "256kbit or 2Mbit",
    {prefix + unit: n for prefix, n in _THOUSANDS.items() for unit in ("bit", "bit/s", "bps")},
)
_SIZE = _Amount(
    "size",
    "100kB or 512MiB",
    {f"{prefix}b": n for prefix, n in _THOUSANDS.items()}
    | {"": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30},
)


@click.command()
@options.owner
@click.option(
    "--goal",
    "least",
    default="cloud-time,bytes",
    help="What to minimise: cloud-time, device-time, time, bytes, memory, a product (a,b=2), "
    "a sum (a+b), or ohem (time+memory).",
)
@click.option("--max-error", type=float, help="The largest error in a score.  [default: release's]")
@click.option("--max-delay", type=_DURATION, help="From a window to the cloud's answer.")
@click.option("--max-request", type=_SIZE, help="The largest request.")
@click.option("--max-memory", type=_SIZE, help="For the plan, in a cloud worker.")
@click.option("--uplink", type=_SPEED, help="A device's link, such as 256kbit.")
@click.option(
    "--rate",
    type=_FREQUENCY,
    help="Readings a second. With it, the delay counts the wait for a request to fill, and the "
    "uplink must keep up with the stream.",
)
@click.option("--security", type=click.Choice([128, 192, 256]), default=128, help="In bits.")
@click.option("--profile", type=options.PATH, help="A device's speed, from `doctor --profile`.")
@click.option("--optimizer", default="elboa", help="The metaheuristic.")
@click.option(
    "--budget", type=click.IntRange(100, 10**6), default=40_000, help="The designs to cost."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, help="Of the search, and never of a key."
)
@click.option("--report", type=options.PATH, help="The HTML report.  [default: OWNER/tuning.html]")
@options.as_json
def tune(
    folder: Path,
    least: str,
    max_error: float | None,
    max_delay: float | None,
    max_request: float | None,
    max_memory: float | None,
    uplink: float | None,
    rate: float | None,
    security: int,
    profile: Path | None,
    optimizer: str,
    budget: int,
    seed: int,
    report: Path | None,
    as_json: bool,
) -> None:
    """Search for the best encryption parameters for the trained model. `release` uses them.

    \b
    Example:
      hushfleet tune --goal bytes --rate 50Hz --max-delay 2min --uplink 256kbit
    """
    from hushfleet.support import files
    from hushfleet_optim.profile import Profile
    from hushfleet_owner import releases
    from hushfleet_owner.folder import Owner

    owner = Owner.open(folder)
    model, device = releases.trained(owner), Profile.load(profile) if profile else None

    # These take seconds, so a wrong path is refused first.
    from hushfleet.ml import cloud_plan, export
    from hushfleet_optim.tuner import Effort, Goal, tune_network
    from hushfleet_optim.tuner import report as reporting
    from hushfleet_owner import tuned_plan

    network = export.network_from(model.job_config, model.weights)
    windows_per_s = rate and rate / model.job_config.data.hop
    goal = Goal(least, max_delay, max_request, max_memory, uplink, windows_per_s)
    effort = Effort(optimizer, budget, seed, device, progress=output.progress)
    if (max_delay or uplink) and not rate:
        output.progress("Without --rate, the limits leave out how long a request takes to fill")
    max_error = cloud_plan.MAX_SCORE_ERROR if max_error is None else max_error
    plan_path, report = tuned_plan.path(owner.path), report or owner.path / "tuning.html"
    with files.drafted(report, replace=True) as draft:  # a bad path fails before the search
        tuned = tune_network(network, goal, effort, max_error=max_error, security=security)
        tuned_plan.save(owner.path, network, tuned.plan)
        draft.write_bytes(reporting.page(tuned).encode())
    if as_json:
        summary = {
            "goal": goal.least,
            "score": tuned.score,
            "untuned": tuned.untuned.measured,
            "tuned": tuned.best.measured,
            "predicted": tuned.best.predicted,
            "delay_s": goal.delay_s(tuned.best.measured),
            "parameters": tuned.plan.contract.parameters,
        }
        output.json_lines([summary | {"plan": str(plan_path), "report": str(report)}])
    else:
        output.say(f"{tuned.plan}\n")
        output.table(("", "untuned", "tuned"), reporting.comparison(tuned))
        output.say(f"\n{reporting.verdict(tuned)}")
        output.say(f"`hushfleet release` will use {plan_path}. The report is {report}.")


COMMANDS = (tune,)
