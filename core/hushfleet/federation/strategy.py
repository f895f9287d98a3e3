"""The step of a job's Flower strategy, which each device and the owner take for themselves."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx

from hushfleet.federation import flower
from hushfleet.ml.config import TrainingConfig
from hushfleet.support.arrays import Floats


def step(
    settings: TrainingConfig, number: int, weights: Floats, change: Floats, moments: bytes
) -> tuple[Floats, bytes]:
    """Return the weights and the strategy's moments after a round with this mean change.

    The strategy sees the model as one array, and one reply: the devices' weighted mean.
    """
    strategy = _restored(settings, weights, moments)
    one = MetricRecord({"num-examples": 1})
    reply = flower.local_reply(RecordDict({"arrays": _record(weights + change), "metrics": one}))
    with _quietly():
        arrays, _ = strategy.aggregate_train(number, [reply])
    assert arrays is not None
    return arrays["weights"].numpy().astype(np.float32), _moments_of(strategy)


def _restored(settings: TrainingConfig, weights: Floats, moments: bytes) -> FedAvg:
    """Return the job's strategy, at these weights and with the moments that were saved."""
    saved = safetensors.numpy.load(moments) if moments else {}
    if settings.strategy == "fedprox":
        return FedProx(proximal_mu=settings.proximal_mu)
    if settings.strategy == "fedadam":
        adam = FedAdam(eta=settings.server_learning_rate)
        adam.current_arrays = {"weights": weights}
        if saved:
            adam.m_t = {"weights": saved["m"]}
            adam.v_t = {"weights": saved["v"]}
        return adam
    averaging = FedAvgM(server_momentum=settings.momentum)
    averaging.current_arrays = _record(weights)
    averaging.momentum_vector = [saved["m"]] if saved else None
    return averaging


def _moments_of(strategy: FedAvg) -> bytes:
    """Return a strategy's moments as safetensors, or nothing if it has none."""
    if isinstance(strategy, FedAdam) and strategy.m_t and strategy.v_t:
        return safetensors.numpy.save({"m": strategy.m_t["weights"], "v": strategy.v_t["weights"]})
    if isinstance(strategy, FedAvgM) and strategy.momentum_vector:
        return safetensors.numpy.save({"m": strategy.momentum_vector[0]})
    return b""


def _record(weights: Floats) -> ArrayRecord:
    return ArrayRecord({"weights": Array(weights.astype(np.float32))})


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep Flower from printing a line for each step into the owner's own program."""

    def important(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logger = logging.getLogger("flwr")
    logger.addFilter(important)
    try:
        yield
    finally:
        logger.removeFilter(important)
