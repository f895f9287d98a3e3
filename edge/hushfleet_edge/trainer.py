"""The child process that lives for one job, and carries the ClientApp's messages."""

import logging
import queue
from pathlib import Path

import torch
from flwr.app import Context, RecordDict

from hushfleet import files, logs
from hushfleet.access.bundles import DeviceBundle
from hushfleet.errors import Error
from hushfleet.federation import flower
from hushfleet.link import Link
from hushfleet_edge.client_app import app
from hushfleet_edge.settings import Settings
from hushfleet_protos.training_pb2 import FlowerMessage

log = logging.getLogger(__name__)


def take_part(settings_path: Path) -> None:
    logs.start()
    torch.set_num_threads(1)  # the other cores are for sensing
    context = Context(0, 0, {"settings": str(settings_path)}, RecordDict(), {})
    replies: queue.SimpleQueue[FlowerMessage | None] = queue.SimpleQueue()
    try:
        bundle = DeviceBundle.load(files.read_settings(settings_path, Settings).bundle)
        with Link(bundle.credentials) as cloud:
            for task in cloud.training.Federate(r for r in iter(replies.get, None) if r):
                message = flower.from_bytes(task.message)
                flower.act_as(message.metadata.run_id, message.metadata.dst_node_id)
                replies.put(FlowerMessage(message=flower.to_bytes(app(message, context))))
    except Error as error:
        log.warning("left the job: %s", error)
    finally:
        replies.put(None)
