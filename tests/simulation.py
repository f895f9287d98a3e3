"""A fleet's training in one thread, for trials: the real apps and protocol, with no network."""

from collections.abc import Callable, Iterable
from pathlib import Path

import tomli_w
from flwr.app import Context, Message, RecordDict

from hushfleet.access.bundles import Address
from hushfleet.federation import flower
from hushfleet.job import Checkpoint, TrainedModel
from hushfleet.ml.config import JobConfig
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet_cloud import server_app
from hushfleet_cloud.training.grid import StreamGrid
from hushfleet_edge.training.handlers import build_app
from hushfleet_owner import members, training
from hushfleet_owner.folder import Owner


class Simulation(StreamGrid):
    """An owner, and a device for each folder of data. Nodes are numbered from 2."""

    def __init__(self, folder: Path, sites: Iterable[Path], clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__(1)
        self.clock, self.app = clock, build_app(clock)
        self.folder, self.contexts = folder, dict[int, Context]()
        self.owner = Owner.create(
            folder / "owner", Address("127.0.0.1", 1), folder / "cloud.bundle"
        )
        self.upload_bytes = 0
        for site in sites:
            self.enroll(site)

    def enroll(self, site: Path) -> None:
        node = len(self.contexts) + 2
        name, settings = f"pi{node}", self.folder / f"pi{node}.toml"
        members.enroll(
            self.owner, name, "role:reader", "role:owner", self.folder / f"{name}.bundle"
        )
        table = {"bundle": f"{name}.bundle", "training": {"data": str(site.resolve())}}
        files.write(settings, tomli_w.dumps(table).encode())
        self.contexts[node] = Context(1, node, {"settings": str(settings)}, RecordDict(), {})

    def train(
        self,
        job_config: JobConfig,
        seen: Callable[[Checkpoint], None] = lambda checkpoint: None,
        *,
        cloud_stage_only: bool = False,
    ) -> TrainedModel:
        path = self.folder / "job"
        path.unlink(missing_ok=True)
        training.hand_over(self.owner, job_config, path, cloud_stage_only=cloud_stage_only)
        end = server_app.run(self, Checkpoint.load(path), seen, clock=self.clock)
        files.write(path, end.to_bytes(), replace=True)
        return training.take_back(self.owner, path)

    def deliver(self, message: Message) -> Message | None:
        """A device's reply, or None if there is none in time."""
        return self.app(message, self.contexts[message.metadata.dst_node_id])

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = []
        for message in messages:
            flower.stamp(message)
            if reply := self.deliver(flower.from_bytes(flower.to_bytes(message))):
                data = flower.to_bytes(reply)
                self.upload_bytes += len(data)
                replies.append(flower.from_bytes(data))
        return replies
