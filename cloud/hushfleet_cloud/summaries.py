"""A day's replies as a few ciphertexts. The reader adds up the slots."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from hushfleet.ckks import sums
from hushfleet.ckks.plan import Plan
from hushfleet_cloud.store.database import Row
from hushfleet_protos.reading_pb2 import Sum

DAY_S = 86_400
_HELD = 64  # replies of one group that wait to be added


def by_day(pages: Iterable[Sequence[Row]], plan: Callable[[int], Plan]) -> Iterator[Sum]:
    """Rows come in order of time. A record counts toward the UTC day on which it ends."""
    rows = (row for page in pages for row in page)
    for day, todays in itertools.groupby(rows, lambda row: int(row.end_time // DAY_S)):
        # Slots line up only within one key, one release and one count of windows.
        groups: dict[tuple[bytes, int, int], tuple[int, list[bytes]]] = {}
        unanswered: Counter[bytes] = Counter()
        for row in todays:
            if not row.contents:
                unanswered[row.key_id] += 1
                continue
            group = row.key_id, row.release, row.windows
            count, replies = groups.pop(group, (0, []))
            count, replies = count + 1, [*replies, row.contents]
            if count == sums.most_addends(plan(row.release)):
                yield _sum(day, group, count, replies, plan)
            elif len(replies) == _HELD:
                groups[group] = count, [sums.add_replies(plan(row.release), replies)]
            else:
                groups[group] = count, replies
        yield from (_sum(day, group, *held, plan) for group, held in groups.items())
        yield from (Sum(key_id=k, day=day, records=n) for k, n in unanswered.items())


def _sum(
    day: int,
    group: tuple[bytes, int, int],
    count: int,
    replies: list[bytes],
    plan: Callable[[int], Plan],
) -> Sum:
    key_id, release, windows = group
    reply = sums.add_replies(plan(release), replies)
    return Sum(key_id=key_id, release=release, day=day, records=count, windows=windows, reply=reply)
