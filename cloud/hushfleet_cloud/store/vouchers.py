"""Listing the replies that await the owner's word, and keeping that word for readers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from hushfleet_cloud.store.cloud_models import is_of
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import keys, records, results, vouchers
from hushfleet_cloud.store.values import ListedReply, StoredVoucher

_LISTED_AT_ONCE = 2**16


@dataclass(frozen=True)
class Vouchers:
    _database: Database

    def awaited(self, release: int, until: float) -> Iterator[list[ListedReply]]:
        """Yield pages of a release's replies, from its last voucher up to a cursor."""
        last = sa.select(sa.func.max(vouchers.c.until)).filter_by(release=release)
        after = self._database.value(last) or 0
        columns = records.c.key_id, *results.c["record", "digest", "finished"]
        select = sa.select(*columns).join_from(results, records)
        select = select.where(
            results.c.release == release,
            sa.func.length(results.c.digest) > 0,
            results.c.finished <= until,
        )
        select = select.order_by(results.c.finished).limit(_LISTED_AT_ONCE)
        while page := self._database.run(select.where(results.c.finished > after)):
            yield [ListedReply(row.key_id, row.record, row.digest) for row in page]
            after = page[-1].finished

    def add(self, given: Sequence[StoredVoucher]) -> None:
        """Store them in one transaction, apart from any whose key has been erased meanwhile."""
        with self._database.transaction() as connection:
            kept = set(connection.scalars(sa.select(keys.c.id)))
            numbered = (asdict(voucher) | {"part": part} for part, voucher in enumerate(given))
            if rows := [row for row in numbered if row["key_id"] in kept]:
                connection.execute(self._database.insert(vouchers).on_conflict_do_nothing(), rows)

    def of_keys(self, key_ids: Collection[bytes], cloud_model: str) -> dict[bytes, list[bytes]]:
        """Return each key's vouchers for a cloud model, or for the releases' own cloud stages."""
        query = sa.select(vouchers.c.key_id, vouchers.c.signed).where(
            vouchers.c.key_id.in_(key_ids), is_of(vouchers.c.release, cloud_model)
        )
        found = defaultdict[bytes, list[bytes]](list)
        for row in self._database.run(query) if key_ids else ():
            found[row.key_id].append(row.signed)
        return found
