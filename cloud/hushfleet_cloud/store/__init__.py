"""All of the cloud's state. Replicas that share one store keep none of their own.

The rest of the cloud calls a Store's parts, and exchanges only `values` with them. SQL stays in
this folder, and what differs between kinds of database stays in `database.py`.
"""

from pathlib import Path

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError
from hushfleet_cloud.store.activity import Activity
from hushfleet_cloud.store.coordination import Coordination
from hushfleet_cloud.store.database import Database, url_of
from hushfleet_cloud.store.history import History
from hushfleet_cloud.store.inventories import Inventories
from hushfleet_cloud.store.published import Published
from hushfleet_cloud.store.queries import Queries
from hushfleet_cloud.store.tasks import TaskQueue
from hushfleet_cloud.store.usage import Usage
from hushfleet_cloud.store.values import Topic


class Store:
    def __init__(self, location: Path | str, clock: Clock = SYSTEM_CLOCK) -> None:
        """The location is a folder for SQLite, or a postgresql:// URL."""
        self.location = location
        self.database = Database(url_of(location))  # not for use outside this folder
        self.published = Published(self.database, clock)
        self.activity = Activity(self.database, clock)
        self.history = History(self.database, clock)
        self.tasks = TaskQueue(self.database, clock)
        self.queries = Queries(self.database)
        self.inventories = Inventories(self.database)
        self.usage = Usage(self.database)
        self.coordination = Coordination(self.database, clock)

    def migrate(self) -> None:
        """Make the tables, or bring them up to date."""
        with self.database.migrating():
            pass

    def belong_to(self, authority: bytes) -> None:
        """Claim the database for a fleet, and refuse one that another fleet has claimed."""
        self.published.announce(Topic.AUTHORITY, 1, authority)
        if self.published.announced(Topic.AUTHORITY) != authority:
            raise InputError(
                f"{self.database} holds another fleet's data",
                "Pass that fleet's --bundle, or another --data.",
            )
