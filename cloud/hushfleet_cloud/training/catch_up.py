"""Bringing devices up to date with a job's history, which the cloud itself cannot read."""

import functools
from collections.abc import Collection

from hushfleet.federation.messages import CatchUp, Position
from hushfleet.job import Checkpoint
from hushfleet.support.clock import Clock
from hushfleet_cloud.training.journal import Journal
from hushfleet_cloud.training.secure_sum import SecureSum

# A message holds as many entries as fit in this, and at least one.
BATCH_BYTES = 4 * 2**20


class Positions:
    """What each node last said that it has of one job's history."""

    def __init__(self, journal: Journal, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._known: dict[int, Position] = {}

    def bring_up_to_date(
        self,
        nodes: Collection[int],
        checkpoint: Checkpoint,
        secure_sum: SecureSum,
        timeout_s: float,
    ) -> list[int]:
        """Send the nodes what they lack, and return those that have it all within the timeout.

        One that is far behind keeps what it has been sent, and goes on from there before the next
        sum. A node that does not answer is asked afresh then.
        """
        deadline = self._clock.monotonic() + timeout_s
        batch = functools.cache(lambda first: self._batch(first, len(checkpoint.heads)))
        ready = []
        behind = list(nodes)
        while behind and (left_s := deadline - self._clock.monotonic()) > 0:
            steps = {}
            firsts = {}
            for node in behind:
                steps[node] = CatchUp(checkpoint.signed_job)
                if known := self._known.pop(node, None):
                    first = firsts[node] = checkpoint.position_after(known.head)
                    key = b"" if first else checkpoint.wrapped_keys.get(known.recipient, b"")
                    steps[node] = CatchUp(checkpoint.signed_job, key, batch(first))
            answers = secure_sum.ask(steps, Position, timeout_s=left_s)
            self._known |= answers
            behind = []
            for node, answer in answers.items():
                position = checkpoint.position_after(answer.head)
                if position == len(checkpoint.heads):
                    ready.append(node)
                elif position != firsts.get(node):  # one that stays where it was is left out
                    behind.append(node)
        return ready

    def _batch(self, first: int, end: int) -> tuple[bytes, ...]:
        entries: list[bytes] = []
        size = 0
        for position in range(first, end):
            entry = self._journal.entry(position)
            size += len(entry)
            if entries and size > BATCH_BYTES:
                break
            entries.append(entry)
        return tuple(entries)
