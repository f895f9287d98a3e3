"""The Flower ServerApp: scaling statistics once, then rounds of training and validation."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from hushfleet.arrays import Floats
from hushfleet.data.schema import Scaling
from hushfleet.errors import CloudError
from hushfleet.federation.job import Fault, Job, Model, RoundReport

_FAULTS: dict[int, str] = {
    Fault.JOB_REFUSED: "refused the job",
    Fault.DATA_UNUSABLE: "could not use their data, as a column or class may not match the job",
}


def server_app(
    job: Job, signed_job: bytes, weights: bytes, report: Callable[[RoundReport | Model], None]
) -> ServerApp:
    app, settings = ServerApp(), job.recipe.training

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        def exchange(messages: Iterable[Message]) -> list[Message]:
            replies = grid.send_and_receive(messages, timeout=settings.round_timeout_s)
            return _quorum(list(replies), settings.min_devices)

        config = ConfigRecord({"job": signed_job})
        query = RecordDict({"config": config})
        replies = exchange(Message(query, node, MessageType.QUERY) for node in grid.get_node_ids())
        scaling = Scaling.from_moments(_total(replies, "moments"))
        config["mean"], config["deviation"] = list(scaling.mean), list(scaling.deviation)

        strategy = FedAvg(min_train_nodes=0, min_evaluate_nodes=0, min_available_nodes=0)
        arrays = ArrayRecord({k: Array(v) for k, v in safetensors.numpy.load(weights).items()})
        rounds = []
        for number in range(1, settings.rounds + 1):
            began = time.monotonic()
            updates = exchange(strategy.configure_train(number, arrays, config, grid))
            arrays = strategy.aggregate_train(number, updates)[0] or arrays
            scores = exchange(strategy.configure_evaluate(number, arrays, config, grid))
            edge, cloud = map(_accuracy, _total(scores, "confusion"))
            size = sum(update.content["arrays"].count_bytes() for update in updates)
            seconds = time.monotonic() - began
            rounds.append(RoundReport(number, len(updates), edge, cloud, size, seconds))
            report(rounds[-1])
        trained = safetensors.numpy.save({name: array.numpy() for name, array in arrays.items()})
        report(Model(job.recipe, scaling, trained, tuple(rounds)))

    return app


def _quorum(replies: list[Message], minimum: int) -> list[Message]:
    """The replies that can be used, if there are enough of them."""
    faults = [_fault(reply) for reply in replies]
    sound = [reply for reply, fault in zip(replies, faults, strict=True) if not fault]
    if len(sound) < minimum:
        causes = "".join(f"; {n} {fault}" for fault, n in Counter(faults).items() if fault)
        raise CloudError(
            f"{len(sound)} devices took part, and the job needs {minimum}{causes}",
            "Each device's own log has the details.",
        )
    return sound


def _fault(reply: Message) -> str | None:
    if reply.has_error():
        return _FAULTS.get(reply.error.code, "failed")
    arrays = (a.numpy() for record in reply.content.array_records.values() for a in record.values())
    return None if all(np.isfinite(a).all() for a in arrays) else "sent values that are not finite"


def _total(replies: list[Message], name: str) -> Floats:
    each = [reply.content.array_records["sums"][name].numpy() for reply in replies]
    return np.asarray(np.sum(each, axis=0))


def _accuracy(confusion: Floats) -> float | None:
    return float(confusion.trace() / confusion.sum()) if confusion.any() else None
