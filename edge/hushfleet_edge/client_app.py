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

from hushfleet import files
from hushfleet.data.schema import Schema
from hushfleet.errors import InputError, IntegrityError
from hushfleet.federation import protocol
from hushfleet.federation.job import STATISTICS, Declined, Fault, Job, digest
from hushfleet.federation.masking import Arrays
from hushfleet.federation.participant import Participant, Session
from hushfleet.models.settings import MAX_DEVICES
from hushfleet_edge.ledger import Ledger
from hushfleet_edge.settings import Settings

if TYPE_CHECKING:
    from hushfleet.data.recordings import Recording
    from hushfleet.federation.site import Site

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


def secure_aggregation(message: Message, context: Context, call_next: Next) -> Message:
    # The session is out of the state while it is in use, so that any error ends it.
    saved = context.state.pop(protocol.RECORD, ConfigRecord())
    settings = files.read_settings(_settings_path(context), Settings)
    bundle, ledger = settings.current_bundle(), Ledger(settings.state_folder)
    participant = Participant(bundle.credentials, bundle.charter.revoked, ledger.record)
    step = protocol.request(message)
    if isinstance(step, protocol.Task):
        job = bundle.credentials.from_owner(Job, step.signed_job)
        if not job.invites(bundle.credentials.identity.public_key):
            raise IntegrityError(f"job {job.version} was signed before this device was enrolled")
        _check(job, step, message.metadata.message_type)
        ledger.admit(job, step.number)
        sent = digest(protocol.body(message.content), _weights(message).data)
        result = call_next(message, context).content.array_records["sums"]
        session = participant.begin(job, step, sent, {k: v.numpy() for k, v in result.items()})
        reply = protocol.pack(session.offer)
    else:
        session = protocol.unpack(RecordDict({protocol.RECORD: saved}), Session)
        reply = protocol.pack(participant.advance(session, step))
    if session.expected:
        context.state.update(protocol.pack(session))
    return Message(reply, reply_to=message)


app = ClientApp(mods=[errors_as_codes, secure_aggregation])


@app.query()
def statistics(message: Message, context: Context) -> Message:
    return _work(message, context, lambda site, task: site.statistics)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _work(message, context, lambda site, task: site.train(task, _weights(message).numpy()))


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _work(
        message, context, lambda site, task: site.validate(task, _weights(message).numpy())
    )


def _check(job: Job, task: protocol.Task, kind: str) -> None:
    """Statistics and validation have one number each, so each is given once in a job."""
    rounds = job.recipe.training.rounds
    allowed = {
        MessageType.QUERY: task.number == STATISTICS == job.first_sum,
        MessageType.TRAIN: 1 <= task.number <= rounds,
        MessageType.EVALUATE: rounds < task.number == job.last_sum,
    }
    if not allowed.get(kind) or not 1 <= task.devices <= MAX_DEVICES:
        raise IntegrityError(f"job {job.version} has no such sum")


def _work(
    message: Message, context: Context, do: "Callable[[Site, protocol.Task], Arrays]"
) -> Message:
    task = protocol.unpack(message.content, protocol.Task)
    arrays = do(_site(_settings_path(context), task.signed_job), task)
    sums = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return Message(RecordDict({"sums": sums}), reply_to=message)


@functools.lru_cache(maxsize=MAX_DEVICES)  # one, unless a fleet is simulated in this process
def _site(settings_path: Path, signed_job: bytes) -> "Site":
    settings = files.read_settings(settings_path, Settings)
    if settings.training is None:
        raise InputError(f"{settings_path} names no training data")
    credentials = settings.current_bundle().credentials
    job = credentials.from_owner(Job, signed_job)
    recordings = _read(settings.training.data, job.recipe.data)
    # Only now, so that a mistake in the job is told without waiting for torch. A SuperNode starts a
    # process for each message, too, and only a sum's first needs it.
    import torch

    from hushfleet.federation.site import Site

    torch.set_num_threads(1)  # the other cores are for sensing
    return Site(credentials.name, job, recordings)


def _read(path: Path, schema: Schema) -> "list[Recording]":
    """The owner wrote the channels' names, so a device may say which of them it lacks."""
    from hushfleet.data.recordings import find_recordings, read_recordings
    from hushfleet.data.tables import read_pieces

    try:
        return read_recordings(path, schema)
    except InputError:
        for file in find_recordings(path):
            table = next(read_pieces(file, schema.read))
            for place, name in enumerate(schema.channels):
                try:
                    table.column(name)
                except InputError as error:
                    raise Declined(Fault.NO_COLUMN + place, error.fault, error.hint) from None
        raise


def _settings_path(context: Context) -> Path:
    return Path(str(context.node_config["settings"]))


def _weights(message: Message) -> Array:
    """Its data is an .npy file, so a digest of that covers the type and shape too."""
    return message.content.array_records["arrays"]["weights"]
