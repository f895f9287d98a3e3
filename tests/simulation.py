"""A fleet's training in one thread, for trials: the real apps and protocol, with no network."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tomli_w
from flwr.app import Context, Message, RecordDict

from hushfleet.access.bundles import Address
from hushfleet.federation import flower, messages
from hushfleet.job import Checkpoint, Job, TrainedModel
from hushfleet.ml.config import JobConfig
from hushfleet.secagg.protocol import Step
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet_cloud import server_app
from hushfleet_cloud.training.catch_up import Positions
from hushfleet_cloud.training.grid import StreamGrid
from hushfleet_cloud.training.journal import InlineJournal
from hushfleet_cloud.training.secure_sum import SecureSum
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
        self.told: list[str] = []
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
        **options: Any,
    ) -> TrainedModel:
        first = self.new_job(job_config, **options)
        return self.accept(server_app.run(self, first, seen, clock=self.clock))

    def new_job(self, job_config: JobConfig, **options: Any) -> Checkpoint:
        """The first checkpoint of a job that the owner signs."""
        path = self.folder / "job"
        path.unlink(missing_ok=True)
        training.hand_over(self.owner, job_config, path, **options)
        return Checkpoint.load(path)

    def accept(self, last: Checkpoint) -> TrainedModel:
        """The model that the owner derives. What it is told on the way is added to `told`."""
        path = self.folder / "job"
        files.write(path, last.to_bytes(), replace=True)
        return training.take_back(self.owner, path, lambda update: self.told.append(update.text))

    def job(self, checkpoint: Checkpoint) -> Job:
        return self.owner.verify(Job, checkpoint.signed_job)

    def secure_sum(self, checkpoint: Checkpoint) -> SecureSum:
        return SecureSum(self, checkpoint.authority, self.job(checkpoint).job_config)

    def catch_up(self, checkpoint: Checkpoint, nodes: Iterable[int]) -> list[int]:
        """Send nodes a job's history as the cloud does, and return those that took it."""
        positions = Positions(InlineJournal(checkpoint, print), self.clock)
        return positions.bring_up_to_date([*nodes], checkpoint, self.secure_sum(checkpoint), 600)

    def send(self, node: int, step: Step, message_type: str = "query") -> Message:
        [reply] = self.send_and_receive([Message(messages.pack(step), node, message_type)])
        return reply

    def fault(self, checkpoint: Checkpoint, node: int = 2) -> int | None:
        """The code with which a device refuses a job or its next sum, or None if it offers."""
        reply = self.send(node, messages.CatchUp(checkpoint.signed_job))
        if not reply.has_error():
            job = self.job(checkpoint)
            number = job.first_sum + len(checkpoint.contributors)
            self.catch_up(checkpoint, [node])
            kind = messages.message_type(number, job.job_config.training.rounds)
            reply = self.send(node, messages.StartSum(number), kind)
        return reply.error.code if reply.has_error() else None

    def forget_contributions(self) -> None:
        """Let the devices take part in the same sums again, as they never would."""
        for ledger in self.folder.glob("*.state/training-ledger*"):
            ledger.unlink()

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
