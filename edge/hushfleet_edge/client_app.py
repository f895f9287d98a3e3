"""The Flower ClientApp. It is installed with the agent, and is never sent by the cloud.

Its handlers return plain arrays. The mods around them let only masked sums and codes out.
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
    try:
        return call_next(message, context)
    except (Declined, IntegrityError, InputError) as error:
        log.error("cannot train: %s", error)
        fault: int = Fault.DATA_UNUSABLE if isinstance(error, InputError) else Fault.JOB_REFUSED
        fault = error.code if isinstance(error, Declined) else fault
    except Exception:
        log.exception("training failed")
        fault = Fault.FAILED
    return Message(Error(fault, ""), reply_to=message)


def secure_aggregation(
    message: Message, context: Context, call_next: Next, clock: Clock = SYSTEM_CLOCK
) -> Message:
    # The session is out of the state while it is in use, so that any error ends it.
    saved = context.state.pop(messages.RECORD, ConfigRecord())
    settings = files.read_settings(_settings_path(context), DeviceSettings)
    bundle, ledger = settings.current_bundle(), TrainingLedger(settings.state_folder)
    contributor = Contributor(bundle.credentials, bundle.device_policy.revoked, ledger.record)
    step = messages.request(message)
    if isinstance(step, Task):
        job = bundle.credentials.from_owner(Job, step.signed_job)
        ledger.notice(job)
        if not job.invites(bundle.credentials.identity.public_key):
            raise IntegrityError(f"job {job.version} was signed before this device was enrolled")
        _check(job, step, message.metadata.message_type)
        until = _valid_until(job, step, bundle.credentials)
        lifetime.check_on_device(job, until, clock)
        ledger.begin(job, step.number)
        sent = digest(messages.body(message.content), _weights(message).data)
        result = call_next(message, context).content.array_records["sums"]
        contribution = contributor.begin(job, step, sent, {k: v.numpy() for k, v in result.items()})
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
    device, task = _device(message, context), _task(message)
    if task.number == MAGNITUDES:
        return _reply(message, device.data.votes())
    device.data.profile.warn_if_far(task.magnitudes, device.name)
    return _reply(message, device.data.statistics(task.magnitudes))


def train(message: Message, context: Context) -> Message:
    site = _device(message, context).site
    return _reply(message, site.train(_task(message), _weights(message).numpy()))


def evaluate(message: Message, context: Context) -> Message:
    site = _device(message, context).site
    return _reply(message, site.validate(_task(message), _weights(message).numpy()))


def build_app(clock: Clock = SYSTEM_CLOCK) -> ClientApp:
    """Return the ClientApp, which judges by this clock whether a job has expired."""
    built = ClientApp(mods=[errors_as_codes, functools.partial(secure_aggregation, clock=clock)])
    built.query()(statistics)
    built.train()(train)
    built.evaluate()(evaluate)
    return built


app = build_app()


class _Device:
    """What lasts for a job. Libraries load when they are needed, which most messages never do."""

    def __init__(self, settings_path: Path, signed_job: bytes) -> None:
        from hushfleet.federation.local_dataset import LocalDataset

        settings = files.read_settings(settings_path, DeviceSettings)
        if settings.training is None:
            raise InputError(f"{settings_path} names no training data")
        credentials = settings.current_bundle().credentials
        self.name, self._job = credentials.name, credentials.from_owner(Job, signed_job)
        self.data = LocalDataset.read(settings.training.data, self._job.job_config)

    @functools.cached_property
    def site(self) -> "LocalTrainer":
        import torch

        from hushfleet.federation.local_trainer import LocalTrainer

        torch.set_num_threads(1)  # the other cores are for sensing
        return LocalTrainer(self.name, self._job, self.data)


_devices = functools.lru_cache(MAX_DEVICES)(_Device)  # one, unless a fleet is simulated here


def _check(job: Job, task: Task, kind: str) -> None:
    """The vote, statistics and validation have one number each, so each is given once in a job."""
    rounds = job.job_config.training.rounds
    allowed = {
        MessageType.QUERY: job.first_sum <= task.number <= STATISTICS,
        MessageType.TRAIN: 1 <= task.number <= rounds,
        MessageType.EVALUATE: rounds < task.number == job.last_sum,
    }
    if not allowed.get(kind) or not 1 <= task.devices <= MAX_DEVICES:
        raise IntegrityError(f"job {job.version} has no such sum")


def _valid_until(job: Job, task: Task, credentials: Credentials) -> int:
    if not job.leased:
        return job.expires
    lease = lifetime.open_lease(credentials, task.signed_lease, task.signed_job)
    return min(job.expires, lease.until)


def _device(message: Message, context: Context) -> _Device:
    return _devices(_settings_path(context), _task(message).signed_job)


def _task(message: Message) -> Task:
    return messages.unpack(message.content, Task)


def _reply(message: Message, arrays: Arrays) -> Message:
    sums = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return Message(RecordDict({"sums": sums}), reply_to=message)


def _settings_path(context: Context) -> Path:
    return Path(str(context.node_config["settings"]))


def _weights(message: Message) -> Array:
    """Its data is an .npy file, so a digest of that covers the type and shape too."""
    return message.content.array_records["arrays"]["weights"]
