"""What the Flower ClientApp does with each message of a job.

The handlers return plain arrays. The mods around them let only masked sums and codes out.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    RecordDict,
)
from flwr.clientapp import ClientApp

from hushfleet.access.bundles import Credentials
from hushfleet.federation import lifetime, messages
from hushfleet.federation.contribution import Contribution, Contributor
from hushfleet.federation.task import Task
from hushfleet.job import MAGNITUDES, STATISTICS, Declined, Fault, Job
from hushfleet.ml.config import MAX_DEVICES
from hushfleet.support import files
from hushfleet.support.arrays import Arrays
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.hashing import digest
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.training.ledger import TrainingLedger

if TYPE_CHECKING:
    from hushfleet.federation.local_trainer import LocalTrainer

Next = Callable[[Message, Context], Message]

log = logging.getLogger(__name__)


def errors_as_codes(message: Message, context: Context, call_next: Next) -> Message:
    """Reply to a failure with a code alone. Its text may tell of the data, so it stays here."""
    try:
        return call_next(message, context)
    except (Declined, IntegrityError, InputError) as error:
        log.error("cannot train: %s", error)
        fault = _fault_code(error)
    except Exception:
        log.exception("training failed")
        fault = Fault.FAILED
    return Message(Error(fault, reason=""), reply_to=message)


def secure_aggregation(
    message: Message, context: Context, call_next: Next, clock: Clock = SYSTEM_CLOCK
) -> Message:
    """Take one step of a secure sum.

    The first step is a task, which runs a handler. Its arrays stay in the context, and later steps
    let them out only under masks.
    """
    # The contribution is out of the state while it is in use, so that any error ends it.
    saved = context.state.pop(messages.RECORD, ConfigRecord())
    settings = files.read_settings(_settings_path(context), DeviceSettings)
    bundle = settings.current_bundle()
    ledger = TrainingLedger(settings.state_folder)
    contributor = Contributor(bundle.credentials, bundle.device_policy.revoked, ledger.record)
    step = messages.request(message)
    if isinstance(step, Task):
        job = bundle.credentials.from_owner(Job, step.signed_job)
        ledger.notice(job)
        if not job.invites(bundle.credentials.identity.public_key):
            raise IntegrityError(f"job {job.version} was signed before this device was enrolled")
        _check_task(job, step, message.metadata.message_type)
        until = _valid_until(job, step, bundle.credentials)
        lifetime.check_on_device(job, until, clock)
        ledger.begin(job, step.number)
        task_digest = digest(messages.body(message.content), _weights(message).data)
        sums = call_next(message, context).content.array_records["sums"]
        arrays = {name: array.numpy() for name, array in sums.items()}
        contribution = contributor.begin(job, step, task_digest, arrays)
        contribution.deadline = until + job.job_config.training.round_timeout_s
        reply = messages.pack(contribution.session.offer)
    else:
        contribution = messages.unpack(RecordDict({messages.RECORD: saved}), Contribution)
        lifetime.check_on_device(contribution.job, contribution.deadline, clock)
        reply = messages.pack(contributor.advance(contribution, step))
    if contribution.session.expected:
        context.state.update(messages.pack(contribution))
    return Message(reply, reply_to=message)


def statistics(message: Message, context: Context) -> Message:
    """Vote on each column's order of magnitude or, once that is agreed, give dataset statistics."""
    local = _local_job(message, context)
    task = _task(message)
    if task.number == MAGNITUDES:
        return _reply(message, local.data.votes())
    local.data.profile.warn_if_far(task.magnitudes, local.name)
    return _reply(message, local.data.statistics(task.magnitudes))


def train(message: Message, context: Context) -> Message:
    trainer = _local_job(message, context).trainer
    return _reply(message, trainer.train(_task(message), _weights(message).numpy()))


def evaluate(message: Message, context: Context) -> Message:
    trainer = _local_job(message, context).trainer
    return _reply(message, trainer.validate(_task(message), _weights(message).numpy()))


def build_app(clock: Clock = SYSTEM_CLOCK) -> ClientApp:
    """Return the ClientApp, which judges by this clock whether a job has expired."""
    built = ClientApp(mods=[errors_as_codes, functools.partial(secure_aggregation, clock=clock)])
    built.query()(statistics)
    built.train()(train)
    built.evaluate()(evaluate)
    return built


class _LocalJob:
    """A device's data and trainer, kept for the whole of a job.

    Most messages need neither, so their libraries load only when they are first used.
    """

    def __init__(self, settings_path: Path, signed_job: bytes) -> None:
        from hushfleet.federation.local_dataset import LocalDataset

        settings = files.read_settings(settings_path, DeviceSettings)
        if settings.training is None:
            raise InputError(f"{settings_path} names no training data")
        credentials = settings.current_bundle().credentials
        self.name = credentials.name
        self._job = credentials.from_owner(Job, signed_job)
        self.data = LocalDataset.read(settings.training.data, self._job.job_config)

    @functools.cached_property
    def trainer(self) -> "LocalTrainer":
        import torch

        from hushfleet.federation.local_trainer import LocalTrainer

        torch.set_num_threads(1)  # the other cores are for sensing
        return LocalTrainer(self.name, self._job, self.data)


# It holds one, unless a fleet is simulated in this process.
_cached_local_job = functools.lru_cache(MAX_DEVICES)(_LocalJob)


def _fault_code(error: Exception) -> int:
    if isinstance(error, Declined):
        return error.code
    return Fault.DATA_UNUSABLE if isinstance(error, InputError) else Fault.JOB_REFUSED


def _check_task(job: Job, task: Task, kind: str) -> None:
    """Raise unless the job has a sum of this number and kind.

    The vote, the statistics and the validation have one number each, so the ledger lets each be
    given only once in a job.
    """
    rounds = job.job_config.training.rounds
    allowed = {
        MessageType.QUERY: job.first_sum <= task.number <= STATISTICS,
        MessageType.TRAIN: 1 <= task.number <= rounds,
        MessageType.EVALUATE: rounds < task.number == job.last_sum,
    }
    if not allowed.get(kind) or not 1 <= task.devices <= MAX_DEVICES:
        raise IntegrityError(f"job {job.version} has no such sum")


def _valid_until(job: Job, task: Task, credentials: Credentials) -> int:
    """Return when the job expires, or when its owner's lease does if that is sooner."""
    if not job.leased:
        return job.expires
    lease = lifetime.open_lease(credentials, task.signed_lease, task.signed_job)
    return min(job.expires, lease.until)


def _local_job(message: Message, context: Context) -> _LocalJob:
    return _cached_local_job(_settings_path(context), _task(message).signed_job)


def _task(message: Message) -> Task:
    return messages.unpack(message.content, Task)


def _reply(message: Message, arrays: Arrays) -> Message:
    sums = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return Message(RecordDict({"sums": sums}), reply_to=message)


def _settings_path(context: Context) -> Path:
    return Path(str(context.node_config["settings"]))


def _weights(message: Message) -> Array:
    """Return the weights. Their data is an .npy file, so its digest covers the type and shape."""
    return message.content.array_records["arrays"]["weights"]
