"""Adding a day's replies into a few ciphertexts. The reader adds up their slots."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hushfleet.ckks import wire
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.runtime import sums
from hushfleet.records import TIME_RESOLUTION_S
from hushfleet.support.errors import Error
from hushfleet_cloud.store.values import RecordFilter, SelectedRecord
from hushfleet_protos.reading_pb2 import Sum

DAY_S = 86_400
_REPLIES_IN_MEMORY = 64  # for each running sum


@dataclass
class _RunningSum:
    """Replies whose slots line up, since they share a key, a release and a count of windows."""

    first: SelectedRecord
    plan: Plan
    count: int = 0
    replies: list[bytes] = field(default_factory=list)

    def add(self, reply: bytes) -> None:
        if len(self.replies) == _REPLIES_IN_MEMORY:
            self.replies = [sums.add_replies(self.plan, self.replies)]
        self.replies.append(reply)
        self.count += 1

    def finish(self, day: int) -> Sum:
        return Sum(
            key_id=self.first.key_id,
            release=self.first.release,
            day=day,
            records=self.count,
            windows=self.first.windows,
            reply=sums.add_replies(self.plan, self.replies),
        )


def by_day(
    records: Iterable[SelectedRecord], wanted: RecordFilter, plan_of: Callable[[int], Plan]
) -> Iterator[Sum | SelectedRecord]:
    """Add up the replies of each UTC day, from records in order of their end.

    A record that cannot be added is passed on as it is, for the reader to open.
    """
    for day, todays in itertools.groupby(records, lambda record: int(record.end_time // DAY_S)):
        start, end = _part_asked_for(day, wanted)
        running: dict[tuple[bytes, int, int], _RunningSum] = {}
        unanswered: Counter[bytes] = Counter()
        for record in todays:
            if not record.contents:
                unanswered[record.key_id] += 1
                continue
            inside = start <= record.start_time and record.end_time < end - TIME_RESOLUTION_S
            if not (inside and _is_sound(record.contents, plan_of(record.release))):
                yield record
                continue
            group = record.key_id, record.release, record.windows
            total = running.pop(group, None) or _RunningSum(record, plan_of(record.release))
            total.add(record.contents)
            if total.count == sums.most_addends(total.plan):
                yield total.finish(day)
            else:
                running[group] = total
        for total in running.values():
            yield total.finish(day)
        for key_id, count in unanswered.items():
            yield Sum(key_id=key_id, day=day, records=count)


def _part_asked_for(day: int, wanted: RecordFilter) -> tuple[float, float]:
    start, end = day * DAY_S, (day + 1) * DAY_S
    return (
        start if wanted.start is None else max(start, wanted.start),
        end if wanted.end is None else min(end, wanted.end),
    )


def _is_sound(reply: bytes, plan: Plan) -> bool:
    """Return whether a reply can be added. A damaged one would spoil its whole day."""
    try:
        wire.parse(wire.MessageKind.REPLY, plan.contract, reply)
    except Error:
        return False
    return True
