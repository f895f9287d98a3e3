"""The privacy that each device has spent, as the owner's ledger has it.

A device counts for itself too, but its card can be wiped or restored. So each private job carries
this account, and a device goes by whichever count is higher. A job is charged in full before it is
sent. If the owner sees it end early, it is charged only for the rounds that may have begun.
"""

from msgspec.structs import replace

from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.wrapping import recipient_id
from hushfleet.job import Job
from hushfleet.ml.charge import Charge
from hushfleet.support.errors import InputError
from hushfleet_owner.ledger import Ledger


def charges(ledger: Ledger) -> tuple[Charge, ...]:
    """Return what each private job cost, and which of today's devices were enrolled only later.

    A device is known by its name, so one that was replaced keeps its account.
    """
    today = {device.name: recipient_id(device.public_key) for device in ledger.active(Role.DEVICE)}
    later = dict(today)
    found: dict[int, Charge] = {}
    for action in ledger.actions:
        for member in action.members:
            later.pop(member.name, None)
        if charge := action.charge:
            first = found.get(charge.job)
            exempt = first.exempt if first else frozenset(later.values())
            found[charge.job] = replace(charge, exempt=exempt)
    return tuple(c for c in found.values() if c.steps and len(c.exempt) < len(today))


def check_plain_job(ledger: Ledger, *, give_up_privacy: bool) -> None:
    """Refuse a job with no bound on data that has one, unless it says that it gives that up."""
    private = _bounded_jobs(ledger)
    if private and not give_up_privacy:
        raise InputError(
            f"job {private[-1]} was private, and a job with no epsilon would give up its bound",
            "Pass --epsilon, or --give-up-privacy (in Python, give_up_privacy=True).",
        )


def open_job(ledger: Ledger, job: Job) -> None:
    """Record what a job that is about to be sent does to the account."""
    if job.job_config.is_private:
        _charge(ledger, job, job.job_config.training.rounds)
    elif _bounded_jobs(ledger):
        ledger.record(
            "give up", f"privacy in job {job.version}", gives_up_privacy_before=job.version
        )


def end_early(ledger: Ledger, job: Job, rounds_seen: int) -> None:
    """Charge a private job that has failed or was stopped for the rounds that it came to.

    One more may have been under way. If there were none, as after a mistake in the job, it is free.
    """
    if job.job_config.is_private and rounds_seen < job.job_config.training.rounds - 1:
        _charge(ledger, job, rounds_seen + 1 if rounds_seen else 0)


def _bounded_jobs(ledger: Ledger) -> list[int]:
    """Return the private jobs whose bound no plain job has given up since."""
    given_up = max(action.gives_up_privacy_before for action in ledger.actions)
    return [charge.job for charge in charges(ledger) if charge.job > given_up]


def _charge(ledger: Ledger, job: Job, rounds: int) -> None:
    from hushfleet.ml import dp_sgd  # Opacus is slow to load

    noise, rate, steps = dp_sgd.spending(job.job_config, rounds)
    config = job.job_config
    detail = f"{rounds} of {config.training.rounds} rounds, at epsilon {config.privacy.epsilon:g}"
    ledger.record(
        "charge", f"job {job.version}", detail, charge=Charge(job.version, noise, rate, steps)
    )
