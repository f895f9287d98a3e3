"""The child process that lives for one job, and carries the ClientApp's messages."""

import logging
import queue
import time
from pathlib import Path

import torch
from flwr.app import Context, RecordDict

from hushfleet import files, logs
from hushfleet.errors import Error, Unreachable
from hushfleet.federation import flower
from hushfleet.link import Link
from hushfleet_edge.client_app import app
from hushfleet_edge.settings import Settings
from hushfleet_protos.training_pb2 import FlowerMessage

# After this long with no cloud, give the memory back. The agent starts another if the job goes on.
PATIENCE_S, RETRY_S = 600, 0.25

log = logging.getLogger(__name__)


def take_part(settings_path: Path) -> None:
    logs.start()
    torch.set_num_threads(1)  # the other cores are for sensing
    context = Context(0, 0, {"settings": str(settings_path)}, RecordDict(), {})
    heard = time.monotonic()
    while (silence := time.monotonic() - heard) < PATIENCE_S:
        replies: queue.SimpleQueue[FlowerMessage | None] = queue.SimpleQueue()
        try:
            bundle = files.read_settings(settings_path, Settings).current_bundle()
            with Link(bundle.credentials) as cloud:
                for task in cloud.training.Federate(filter(None, iter(replies.get, None))):
                    if not task.message:
                        return
                    message = flower.from_bytes(task.message)
                    flower.act_as(message.metadata.run_id, message.metadata.dst_node_id)
                    replies.put(FlowerMessage(message=flower.to_bytes(app(message, context))))
                    heard = time.monotonic()
        except Unreachable:
            pass
        except Error as error:
            log.warning("left the job: %s", error)
            return
        finally:
            replies.put(None)
        time.sleep(RETRY_S + silence / 100)
    log.warning("left the job: the cloud does not answer")
