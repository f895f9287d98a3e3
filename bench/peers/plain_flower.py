"""Flower's FedAvg with no training, no evaluation and no secure aggregation: a round's overhead."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    ends: list[float] = []
    FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3).start(
        grid,
        ArrayRecord([np.ones(100_000, np.float32)]),
        num_rounds=4,
        evaluate_fn=lambda number, arrays: ends.append(time.monotonic()),
    )
    Path(str(context.run_config["out"])).write_text(json.dumps(ends[1:]))


@client.train()
def train(message: Message, context: Context) -> Message:
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
