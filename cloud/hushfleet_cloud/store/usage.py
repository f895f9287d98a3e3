"""How much the database holds of each kind of contents. Each answer reads a whole table."""

from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import keys, records, releases, results
from hushfleet_cloud.store.values import Contents, ContentsSize

_COLUMNS = {
    Contents.RECORD_BODIES: records.c.body,
    Contents.RECORD_HEADERS: records.c.header,
    Contents.REPLIES: results.c.reply,
    Contents.EVALUATION_KEYS: keys.c.evaluation,
    Contents.WRAPPED_KEYS: keys.c.note,
    Contents.RELEASES: releases.c.signed,
}


@dataclass(frozen=True)
class Usage:
    _database: Database

    def size(self, contents: Contents) -> ContentsSize:
        column = _COLUMNS[contents]
        totals = sa.select(sa.func.count(), sa.func.sum(sa.func.length(column)))
        [(count, total_bytes)] = self._database.run(totals)
        return ContentsSize(count=count, total_bytes=total_bytes or 0)
