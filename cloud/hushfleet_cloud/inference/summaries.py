"""A day's replies as a few ciphertexts. The reader adds up the slots."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from hushfleet.ckks import wire
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.runtime import sums
from hushfleet.records import TIME_RESOLUTION_S
from hushfleet.support.errors import Error
from hushfleet_cloud.store.database import Row
from hushfleet_protos.reading_pb2 import ReadQuery, Sum

DAY_S = 86_400
_HELD = 64  # replies of one group that wait to be added


def by_day(
    rows: Iterable[Row], query: ReadQuery, plan: Callable[[int], Plan]
) -> Iterator[Sum | Row]:
    """Add up the replies of each UTC day, from rows in order of their end.

    A row that cannot be added is passed on as it is, for the reader to open.
    """
    for day, todays in itertools.groupby(rows, lambda row: int(row.end_time // DAY_S)):
        start, end = _part_asked_for(day, query)
        # Slots line up only within one key, one release and one count of windows.
        groups: dict[tuple[bytes, int, int], tuple[int, list[bytes]]] = {}
        unanswered: Counter[bytes] = Counter()
        for row in todays:
            if not row.contents:
                unanswered[row.key_id] += 1
                continue
            inside = start <= row.start_time and row.end_time < end - TIME_RESOLUTION_S
            if not (inside and _is_sound(row.contents, plan(row.release))):
                yield row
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


def _part_asked_for(day: int, query: ReadQuery) -> tuple[float, float]:
    start, end = day * DAY_S, (day + 1) * DAY_S
    return (
        max(start, query.start) if query.HasField("start") else start,
        min(end, query.end) if query.HasField("end") else end,
    )


def _is_sound(reply: bytes, plan: Plan) -> bool:
    """One damaged reply should not cost the reader its whole day."""
    try:
        wire.parse(wire.MessageKind.REPLY, plan.contract, reply)
    except Error:
        return False
    return True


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
