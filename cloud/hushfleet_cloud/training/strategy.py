"""Flower's strategies, behind secure aggregation."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import cast

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx, Strategy
from msgspec.structs import replace

from hushfleet.federation import messages, updates
from hushfleet.federation.lifetime import STEP_TIMEOUT_S
from hushfleet.federation.task import Task
from hushfleet.ml.config import MAX_DEVICES, JobConfig, TrainingConfig
from hushfleet.support.arrays import Floats
from hushfleet_cloud.training.secure_sum import SecureSum, SumFailed, Total


class SecureAggregation(Strategy):
    """Wraps a strategy, which then sees one reply in each round: the devices' weighted mean.

    The model is one array, `weights`. Set `task` before a round, and read `total` after it.
    """

    task: Task
    total: Total

    def __init__(self, inner: Strategy, job_config: JobConfig, authority: bytes) -> None:
        self.inner = inner
        self._settings = job_config.training
        self._authority = authority
        self._columns = *job_config.data.channels, job_config.data.label

    def summary(self) -> None:
        self.inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._weights = arrays["weights"].numpy()
        asked = self.inner.configure_train(server_round, arrays, config, _with_fixed_nodes(grid))
        return self.with_task(asked, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        replies = list(replies)
        change = updates.mean_change(self.sum(replies).arrays, self._settings.max_update_norm)
        if change is None:
            raise SumFailed("the sum held no usable update", spent=True)
        one = MetricRecord({"num-examples": 1})
        mean = RecordDict({"arrays": as_record(self._weights + change), "metrics": one})
        reply = Message(mean, reply_to=replies[0])
        arrays, metrics = self.inner.aggregate_train(server_round, [reply])
        assert arrays is not None
        return as_record(arrays["weights"].numpy()), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        asked = self.inner.configure_evaluate(server_round, arrays, config, _with_fixed_nodes(grid))
        return self.with_task(asked, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        self.sum(replies)

    def with_task(self, chosen: Iterable[Message], grid: Grid) -> list[Message]:
        """Add the task to the messages that start a sum."""
        self._grid = grid
        asked = list(chosen)[:MAX_DEVICES]
        self.task = replace(self.task, devices=len(asked))
        task = messages.pack(self.task)
        for message in asked:
            message.content.update(task)
            message.metadata.ttl = max(message.metadata.ttl, self._settings.round_timeout_s)
        return asked

    def sum(self, replies: Iterable[Message]) -> Total:
        """Complete the secure sum to which these replies are the devices' offers."""
        settings = self._settings
        timeout_s = min(STEP_TIMEOUT_S, settings.round_timeout_s)
        steps = SecureSum(
            self._grid,
            self._authority,
            min_devices=settings.min_devices,
            timeout_s=timeout_s,
            columns=self._columns,
        )
        self.total = steps.total(replies)
        return self.total


def _with_fixed_nodes(grid: Grid) -> Grid:
    """Return a grid whose list of nodes stays as it is now.

    Flower counts the nodes and then samples them, and fails if one has left in between.
    """
    nodes = list(grid.get_node_ids())
    return cast(Grid, SimpleNamespace(get_node_ids=lambda: nodes))


def as_record(weights: Floats) -> ArrayRecord:
    return ArrayRecord({"weights": Array(weights.astype(np.float32))})


def restore(settings: TrainingConfig, state: bytes) -> FedAvg:
    """Return the job's strategy, with the moments that `state_of` saved."""
    saved = safetensors.numpy.load(state) if state else {}
    strategy: FedAvg
    if settings.strategy == "fedadam":
        strategy = FedAdam(eta=settings.server_learning_rate)
        if saved:
            strategy.m_t, strategy.v_t = {"weights": saved["m"]}, {"weights": saved["v"]}
    elif settings.strategy == "fedprox":
        strategy = FedProx(proximal_mu=settings.proximal_mu)
    else:
        strategy = FedAvgM(server_momentum=settings.momentum)
        strategy.momentum_vector = [saved["m"]] if saved else None
    # The job's own quorum and deadline apply. Flower's would wait for ever.
    strategy.min_train_nodes = strategy.min_evaluate_nodes = strategy.min_available_nodes = 0
    return strategy


def state_of(strategy: Strategy) -> bytes:
    """Return a strategy's moments as safetensors, or nothing if it has none yet."""
    if isinstance(strategy, FedAdam) and strategy.m_t and strategy.v_t:
        return safetensors.numpy.save({"m": strategy.m_t["weights"], "v": strategy.v_t["weights"]})
    if isinstance(strategy, FedAvgM) and strategy.momentum_vector:
        return safetensors.numpy.save({"m": strategy.momentum_vector[0]})
    return b""
