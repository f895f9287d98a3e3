"""Running a secure sum over a Flower Grid, and telling the owner why one failed."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from hushfleet.federation import flower, messages
from hushfleet.job import Fault
from hushfleet.secagg.aggregator import Aggregator, FalseShare, TooFewDevices, choose_cohort
from hushfleet.secagg.protocol import Offer, Step
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import CloudError, Error

T = TypeVar("T")

# What to say of each fault code. After a lasting one, asking the same device again would not help.
_LASTING: dict[int, str] = {
    Fault.JOB_REFUSED: "refused the job",
    Fault.DATA_UNUSABLE: "could not use their data, as a file or a class may not match the job",
    Fault.BUDGET_SPENT: "would exceed their privacy budget, which `privacy.budget` sets",
    Fault.NOT_FINITE: "have values that are too large to add up",
    Fault.EXPIRED: "found the job expired, so check their clocks",
}
_PASSING: dict[int, str] = {
    Fault.ALREADY_CONTRIBUTED: "had already contributed to the round",
    Fault.ASKED_TOO_OFTEN: "had been asked for the round too often",
    flower.ErrorCode.NODE_UNAVAILABLE: "lost their connection",
}

_COLUMN_HINT = "Check its spelling. Files with no header need `read.columns` in the job's [data]. "


class SumFailed(CloudError):
    """A sum gave no total. `spent` and `unable` say whether to try again, and with whom."""

    def __init__(
        self, fault: str, hint: str = "", *, spent: bool, unable: Collection[int] = ()
    ) -> None:
        super().__init__(fault, hint + "Each device's own log has the details.")
        self.spent = spent  # devices have contributed, and will not do so again for this number
        self.unable = unable  # the nodes that would fail in the same way again


@dataclass(frozen=True)
class Total:
    arrays: Arrays
    devices: int
    upload_bytes: int


@dataclass
class SecureSum:
    """One sum on a Grid, from the point at which devices have replied to its Task."""

    grid: Grid
    authority: bytes
    min_devices: int
    timeout_s: float  # for each step
    columns: Sequence[str] = ()  # the job's channels and label, which devices name by number
    _faults: Counter[int] = field(default_factory=Counter)
    _unable: set[int] = field(default_factory=set)
    _upload_bytes: int = 0

    def total(self, replies: Iterable[Message]) -> Total:
        """Run the remaining steps with the devices that offered, or raise SumFailed."""
        members = choose_cohort(self._read(replies, Offer), self.authority)
        # A round that most have contributed to, before a restart, is not run again on the rest.
        done = self._faults[Fault.ALREADY_CONTRIBUTED] + self._faults[Fault.ASKED_TOO_OFTEN]
        if done > len(members):
            raise self._explained(TooFewDevices(0, self.min_devices), spent=True)
        aggregator = Aggregator(members, self._ask, min_cohort=self.min_devices)
        try:
            arrays, devices = aggregator.run()
        except TooFewDevices as error:
            raise self._explained(error, spent=aggregator.asked_for_inputs) from None
        except FalseShare as error:
            raise SumFailed(error.fault, spent=True) from None
        return Total(arrays, devices, self._upload_bytes)

    def _ask(self, steps: Mapping[int, Step], kind: type[T]) -> dict[int, T]:
        sent = [
            Message(messages.pack(step), node, MessageType.QUERY) for node, step in steps.items()
        ]
        return self._read(self.grid.send_and_receive(sent, timeout=self.timeout_s), kind)

    def _read(self, replies: Iterable[Message], kind: type[T]) -> dict[int, T]:
        """Return the well-formed answers by node, and count the faults that others report."""
        answers = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error():
                code = reply.error.code
                self._faults[code] += 1
                if code in _LASTING or code >= Fault.NO_COLUMN:
                    self._unable.add(node)
                continue
            with contextlib.suppress(Error):
                answers[node] = messages.unpack(reply.content, kind)
                self._upload_bytes += len(messages.body(reply.content))
        return answers

    def _explained(self, error: TooFewDevices, *, spent: bool) -> SumFailed:
        """Add to the error how many devices reported each fault."""
        texts = _LASTING | _PASSING
        for code, name in enumerate(self.columns, Fault.NO_COLUMN):
            texts[code] = f"lack the job's column {name!r}"
        causes = [f"{count} {texts.get(code, 'failed')}" for code, count in self._faults.items()]
        hint = _COLUMN_HINT if max(self._faults, default=0) >= Fault.NO_COLUMN else ""
        return SumFailed("; ".join([error.fault, *causes]), hint, spent=spent, unable=self._unable)
