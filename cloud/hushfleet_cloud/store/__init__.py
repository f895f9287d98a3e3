"""All of the cloud's state. Replicas that share one store keep none of their own."""

from pathlib import Path

import sqlalchemy as sa

from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database, url_of
from hushfleet_cloud.store.fleet import Activity
from hushfleet_cloud.store.history import History
from hushfleet_cloud.store.published import Published
from hushfleet_cloud.store.tables import jobs
from hushfleet_cloud.store.tasks import Tasks


class Store(Database):
    def __init__(self, location: Path | str) -> None:
        super().__init__(url_of(location))
        self.location = location
        self.published, self.fleet = Published(self), Activity(self)
        self.history, self.tasks = History(self, self.fleet), Tasks(self)

    def belong_to(self, authority: bytes) -> None:
        """The first fleet to use a database keeps it. Another's data would only be mixed in."""
        self.published.announce("fleet", 1, authority)
        if self.published.news("fleet") != authority:
            raise InputError(
                f"{self} holds another fleet's data",
                "Pass that fleet's --bundle, or another --data.",
            )

    def save_checkpoint(self, version: int, checkpoint: bytes) -> None:
        """Only the newest job's is kept."""
        self.run(jobs.delete(), jobs.insert().values(version=version, checkpoint=checkpoint))

    def checkpoint(self) -> bytes | None:
        saved: bytes | None = self.value(sa.select(jobs.c.checkpoint))
        return saved
