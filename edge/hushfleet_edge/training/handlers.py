"""What the Flower ClientApp does with each message of a job.

The handlers return plain arrays. The mods around them let only masked sums and codes out.
The model never comes from the cloud: a device derives it from the job's history.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    RecordDict,
)
from flwr.clientapp import ClientApp
from msgspec.structs import replace

from hushfleet.access.bundles import Credentials
from hushfleet.access.pki import wrapping
from hushfleet.data.schema import Scaling
from hushfleet.federation import job_key, lifetime, messages
from hushfleet.federation.contribution import Contribution, Contributor
from hushfleet.federation.job_state import JobState
from hushfleet.federation.messages import CatchUp, Position, StartSum
from hushfleet.job import MAGNITUDES, Declined, Fault, Job
from hushfleet.ml.config import MAX_DEVICES
from hushfleet.support import files
from hushfleet.support.arrays import Arrays
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.training.ledger import TrainingLedger

if TYPE_CHECKING:
    from hushfleet.federation.local_trainer import LocalTrainer

_STATE = "job-state"  # its record in the context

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
    """Catch up with a job, or take one step of a secure sum.

    A sum's first step runs a handler. Its arrays stay in the context, and later steps let them out
    only under masks.
    """
    # The contribution is out of the context while it is in use, so that any error ends it.
    saved = context.state.pop(messages.RECORD, ConfigRecord())
    settings = files.read_settings(_settings_path(context), DeviceSettings)
    bundle = settings.current_bundle()
    ledger = TrainingLedger(settings.state_folder, bundle.credentials.identity.public_key)
    contributor = Contributor(bundle.credentials, bundle.device_policy.revoked, ledger.record)
    step = messages.request(message)
    if isinstance(step, CatchUp):
        job = _accept_job(step.signed_job, bundle.credentials, ledger, clock)
        position = _catch_up(context, job, step, bundle.credentials)
        return Message(messages.pack(position), reply_to=message)
    if isinstance(step, StartSum):
        state = _job_state(context)
        lifetime.check_on_device(state.job, clock)
        _check_is_next(state, step.number, message.metadata.message_type)
        ledger.begin(state.job, step.number)
        sums = call_next(message, context).content.array_records["sums"]
        arrays = {name: array.numpy() for name, array in sums.items()}
        contribution = contributor.begin(
            state.job, step.number, arrays, key=state.key, head=state.head
        )
        reply = messages.pack(contribution.session.offer)
    else:
        contribution = messages.unpack(RecordDict({messages.RECORD: saved}), Contribution)
        lifetime.check_on_device(contribution.job, clock)
        reply = messages.pack(contributor.advance(contribution, step))
    if contribution.session.expected:
        context.state.update(messages.pack(contribution))
    return Message(reply, reply_to=message)


def statistics(message: Message, context: Context) -> Message:
    """Vote on each column's order of magnitude or, once that is agreed, give dataset statistics."""
    state = _job_state(context)
    local = _local_job(context, state)
    if state.number == MAGNITUDES:
        return _reply(message, local.data.votes())
    local.data.profile.warn_if_far(state.magnitudes, local.name)
    return _reply(message, local.data.statistics(state.magnitudes))


def train(message: Message, context: Context) -> Message:
    state = _job_state(context)
    trainer = _local_job(context, state).trainer(state.weights)
    return _reply(message, trainer.train(state.assignment, state.weights))


def evaluate(message: Message, context: Context) -> Message:
    state = _job_state(context)
    trainer = _local_job(context, state).trainer(state.weights)
    return _reply(message, trainer.validate(state.assignment, state.weights))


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

    def __init__(self, settings_path: Path, signed_job: bytes, scaling: Scaling | None) -> None:
        from hushfleet.federation.local_dataset import LocalDataset

        settings = files.read_settings(settings_path, DeviceSettings)
        if settings.training is None:
            raise InputError(f"{settings_path} names no training data")
        credentials = settings.current_bundle().credentials
        self.name = credentials.name
        self._job = replace(credentials.from_owner(Job, signed_job), scaling=scaling)
        self.data = LocalDataset.read(settings.training.data, self._job.job_config)
        self._trainer: LocalTrainer | None = None

    def trainer(self, weights: bytes) -> "LocalTrainer":
        import torch

        from hushfleet.federation.local_trainer import LocalTrainer

        if not self._trainer:
            torch.set_num_threads(1)  # the other cores are for sensing
            self._trainer = LocalTrainer(self.name, self._job, self.data, weights)
        return self._trainer


# It holds one, unless a fleet is simulated in this process.
_cached_local_job = functools.lru_cache(MAX_DEVICES)(_LocalJob)


def _fault_code(error: Exception) -> int:
    if isinstance(error, Declined):
        return error.code
    return Fault.DATA_UNUSABLE if isinstance(error, InputError) else Fault.JOB_REFUSED


def _accept_job(
    signed_job: bytes, credentials: Credentials, ledger: TrainingLedger, clock: Clock
) -> Job:
    """Return the job, if its owner signed it for this device and it is neither old nor expired."""
    job = credentials.from_owner(Job, signed_job)
    ledger.notice(job)
    if not job.invites(credentials.identity.public_key):
        raise IntegrityError(f"job {job.version} was signed before this device was enrolled")
    lifetime.check_on_device(job, clock)
    return job


def _catch_up(context: Context, job: Job, step: CatchUp, credentials: Credentials) -> Position:
    """Replay the entries, from the job's start if the key is with them."""
    state = _job_state(context) if _STATE in context.state else None
    context.state.pop(_STATE, None)  # an entry that is refused leaves nothing half applied
    entries = list(step.entries)
    if step.wrapped_key and entries:
        key = job_key.unwrap(job, step.wrapped_key, credentials.key)
        state = JobState.at_start(step.signed_job, job, key, sealed_start=entries.pop(0))
    recipient = wrapping.recipient_id(credentials.identity.public_key)
    if not state or state.signed_job != step.signed_job:
        return Position(recipient, head=b"")
    try:
        for entry in entries:
            state.advance(entry)
    except (InputError, IntegrityError) as error:
        raise Declined(Fault.HISTORY_UNUSABLE, error.fault, error.hint) from None
    context.state[_STATE] = ConfigRecord({"body": msgspec.msgpack.encode(state)})
    return Position(recipient, state.head)


def _check_is_next(state: JobState, number: int, message_type: str) -> None:
    """Raise unless this sum follows the history that the device has."""
    expected = messages.message_type(state.number, state.job.job_config.training.rounds)
    if state.complete or (number, message_type) != (state.number, expected):
        raise IntegrityError(f"sum {number} is not the next of job {state.job.version}")


def _job_state(context: Context) -> JobState:
    encoded = context.state.config_records.get(_STATE, ConfigRecord()).get("body")
    if not isinstance(encoded, bytes):
        raise IntegrityError("a sum was asked for before its job was sent")
    return msgspec.msgpack.decode(encoded, type=JobState)


def _local_job(context: Context, state: JobState) -> _LocalJob:
    return _cached_local_job(_settings_path(context), state.signed_job, state.job.scaling)


def _reply(message: Message, arrays: Arrays) -> Message:
    sums = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return Message(RecordDict({"sums": sums}), reply_to=message)


def _settings_path(context: Context) -> Path:
    return Path(str(context.node_config["settings"]))
