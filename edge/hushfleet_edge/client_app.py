"""The Flower ClientApp. It is installed with the agent, and is never sent by the cloud."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from hushfleet import files
from hushfleet.access.bundles import DeviceBundle
from hushfleet.data import schema
from hushfleet.data.recordings import Recording, hold_out
from hushfleet.data.tables import find_tables
from hushfleet.errors import InputError, IntegrityError
from hushfleet.federation.job import Fault, Job
from hushfleet.models import training
from hushfleet.models.network import Network
from hushfleet_edge.settings import Settings

log = logging.getLogger(__name__)


def _errors_as_codes(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    try:
        return call_next(message, context)
    except (IntegrityError, InputError) as error:
        log.error("cannot train: %s", error)
        fault = Fault.DATA_UNUSABLE if isinstance(error, InputError) else Fault.JOB_REFUSED
    except Exception:
        log.exception("training failed")
        fault = Fault.FAILED
    return Message(Error(fault, ""), reply_to=message)


app = ClientApp(mods=[_errors_as_codes])


@app.query()
def statistics(message: Message, context: Context) -> Message:
    moments = schema.moments(recording.rows for recording in _site(message, context).training)
    return Message(RecordDict({"sums": ArrayRecord({"moments": Array(moments)})}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    site = _site(message, context)
    network, recordings = _prepare(message, site, site.training)
    number = message.content.config_records["config"]["server-round"]
    assert isinstance(number, int)
    rng = np.random.default_rng([site.job.recipe.training.seed, number, *site.name.encode()])
    training.train_round(network, recordings, number, rng)
    examples = sum(len(recording.windows(site.job.recipe.data)[1]) for recording in recordings)
    content = RecordDict(
        {
            "arrays": ArrayRecord(network.state_dict()),
            "metrics": MetricRecord({"num-examples": examples}),
        }
    )
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    site = _site(message, context)
    network, recordings = _prepare(message, site, site.validation)
    counts = np.zeros((2, *[len(site.job.recipe.data.classes)] * 2), np.int64)
    if recordings:
        answers = training.answer(network, recordings)
        counts[0] = training.confusion(answers.labels, answers.edge_scores)
        counts[1] = training.confusion(answers.labels, answers.cloud_scores)
    sums = ArrayRecord({"confusion": Array(counts)})
    return Message(RecordDict({"sums": sums}), reply_to=message)


@dataclass(frozen=True)
class _Site:
    name: str
    job: Job
    training: list[Recording]
    validation: list[Recording]


def _site(message: Message, context: Context) -> _Site:
    signed_job = message.content.config_records["config"]["job"]
    assert isinstance(signed_job, bytes)
    return _load_site(Path(str(context.node_config["settings"])), signed_job)


@functools.lru_cache(maxsize=1)
def _load_site(settings_path: Path, signed_job: bytes) -> _Site:
    settings = files.read_settings(settings_path, Settings)
    credentials = DeviceBundle.load(settings.bundle).credentials
    job = credentials.from_owner(Job, signed_job)
    newest = settings.state_folder / "job"
    if newest.exists() and job.version < Job.load(newest).version:
        raise IntegrityError(f"job {job.version} is older than one that this device has run")
    files.write(newest, job.to_bytes(), replace=True)

    if settings.training is None:
        raise InputError(f"{settings_path} names no training data")
    data = job.recipe.data
    recordings = [Recording.read(path, data) for path in find_tables(settings.training.data)]
    kept, held = hold_out(recordings, data, job.recipe.training.validation)
    if not kept:
        raise InputError(f"no recording is as long as the job's window of {data.window} rows")
    shuffled = [held[index] for index in np.random.default_rng(0).permutation(len(held))]
    return _Site(credentials.name, job, kept, shuffled)


def _prepare(
    message: Message, site: _Site, recordings: list[Recording]
) -> tuple[Network, list[Recording]]:
    network = Network(site.job.recipe)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    config = message.content.config_records["config"]
    mean, deviation = (tuple(np.ravel(config[name]).tolist()) for name in ("mean", "deviation"))
    scaling = schema.Scaling(mean, deviation)
    return network, [recording.scaled(scaling) for recording in recordings]
