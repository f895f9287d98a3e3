"""The child process that lives for one job, and carries the ClientApp's messages."""

import logging
import queue
from pathlib import Path

from flwr.app import Context, RecordDict

from hushfleet.federation import flower
from hushfleet.support import files, logs
from hushfleet.support.errors import Error, Unreachable
from hushfleet.support.retry import persistently
from hushfleet.transport import Link
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.training.handlers import build_app
from hushfleet_protos.training_pb2 import FlowerMessage

log = logging.getLogger(__name__)


def take_part(settings_path: Path) -> None:
    """Answer the job's messages until it ends, and reconnect if the cloud is away for a while."""
    logs.start()
    # It outlasts a connection, so that the device need not replay the job's history after each.
    context = Context(
        run_id=0,
        node_id=0,
        node_config={"settings": str(settings_path)},
        state=RecordDict(),
        run_config={},
    )
    try:
        persistently(lambda: _serve(settings_path, context))
    except Error as error:
        log.warning("left the job: %s", error)


def _serve(settings_path: Path, context: Context) -> None:
    """Pass each message on one stream to the ClientApp, and send back its reply."""
    app = build_app()
    replies: queue.SimpleQueue[FlowerMessage | None] = queue.SimpleQueue()
    bundle = files.read_settings(settings_path, DeviceSettings).current_bundle()
    try:
        with Link(bundle.credentials) as cloud:
            for task in cloud.training.Federate(filter(None, iter(replies.get, None))):
                if not task.message:
                    return
                message = flower.from_bytes(task.message)
                flower.act_as(message.metadata.run_id, message.metadata.dst_node_id)
                replies.put(FlowerMessage(message=flower.to_bytes(app(message, context))))
        raise Unreachable("the cloud closed the stream before the job ended")
    finally:
        replies.put(None)
