"""The cloud's side of a secure sum. It relays the devices' messages, and learns their total."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from hushfleet.access.pki import signing
from hushfleet.federation import flower
from hushfleet.job import Fault, digest
from hushfleet.secagg import masking, protocol
from hushfleet.secagg.protocol import AdvertiseKeys, Offer
from hushfleet.support.errors import CloudError, Error

T = TypeVar("T")

# Asking the same device again would not help.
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
    def __init__(
        self, fault: str, hint: str = "", *, spent: bool, unable: Collection[int] = ()
    ) -> None:
        super().__init__(fault, hint + "Each device's own log has the details.")
        self.spent = spent  # devices have contributed, and will not do so again for this number
        self.unable = unable  # the nodes that would fail in the same way again


@dataclass(frozen=True)
class Total:
    arrays: masking.Arrays
    devices: int
    upload_bytes: int


@dataclass(frozen=True)
class _Member:
    node: int
    signing_key: bytes
    offer: Offer
    advertised: AdvertiseKeys


@dataclass
class SecureSum:
    """One sum, from the devices' replies to its Task."""

    grid: Grid
    authority: bytes
    minimum: int
    timeout_s: float  # for each step
    columns: Sequence[str] = ()  # the job's channels and label, which devices name by number
    _members: list[_Member] = field(default_factory=list)
    _faults: Counter[int] = field(default_factory=Counter)
    _unable: set[int] = field(default_factory=set)
    _upload_bytes: int = 0
    _spent: bool = False

    def total(self, replies: Iterable[Message]) -> Total:
        self._members = members = self._cohort(self._read(replies, Offer))
        # A round that most have contributed to, before a restart, is not run again on the rest.
        done = self._faults[Fault.ALREADY_CONTRIBUTED] + self._faults[Fault.ASKED_TOO_OFTEN]
        self._spent = done > len(members)
        self._require(0 if self._spent else len(members), self.minimum)
        self._needed = protocol.threshold(len(members), self.minimum)
        cohort = protocol.Cohort(tuple(member.offer for member in members))

        dealt = self._ask(dict.fromkeys(range(len(members)), cohort), protocol.ShareKeys)
        dealt = {p: d for p, d in dealt.items() if d.shares.keys() == set(range(len(members)))}
        self._require(len(dealt), self._needed)
        self._spent = True
        deliveries = {
            to: protocol.Delivered({by: d.shares[to] for by, d in dealt.items()}) for to in dealt
        }
        vector, survivors = masking.Vector(members[0].advertised.layout), []
        for place, masked in sorted(self._ask(deliveries, protocol.MaskedInput).items()):
            with contextlib.suppress(Error):
                vector.add(masked.vector)
                survivors.append(place)

        listed = protocol.SurvivorList(cohort.digest(), tuple(survivors))
        asked = dict.fromkeys(survivors, protocol.Survivors(listed.places))
        signed = {}
        for place, reply in self._ask(asked, protocol.Signature).items():
            with contextlib.suppress(Error):
                key = members[place].signing_key
                if signing.verify(protocol.SurvivorList, reply.signed_list, key) == listed:
                    signed[place] = reply.signed_list
        revealed = self._ask(dict.fromkeys(signed, protocol.Signatures(signed)), protocol.Unmasking)
        for place in dealt:
            self._unmask(vector, place, listed, revealed)
        return Total(vector.arrays(), len(survivors), self._upload_bytes)

    def _cohort(self, offers: Mapping[int, Offer]) -> list[_Member]:
        """The largest group of distinct devices that agree on what is summed."""
        groups: dict[object, dict[str, _Member]] = {}
        for node, offer in offers.items():
            with contextlib.suppress(Error):
                peer, advertised = offer.open(self.authority)
                group = groups.setdefault((advertised.task, advertised.layout), {})
                group[peer.name] = _Member(node, peer.public_key, offer, advertised)
        return list(max(groups.values(), key=len, default={}).values())

    def _unmask(
        self,
        vector: masking.Vector,
        place: int,
        listed: protocol.SurvivorList,
        revealed: Mapping[int, protocol.Unmasking],
    ) -> None:
        """Remove a survivor's self mask, or the masks that survivors share with a dropout."""
        advertised = self._members[place].advertised
        if place in revealed:
            seed = revealed[place].self_seed
        else:
            held = {by: reply.shares.get(place, b"") for by, reply in revealed.items()}
            shares = {by: share for by, share in held.items() if len(share) == masking.SEED_BYTES}
            seed = masking.combine(shares, self._needed)
        if place in listed.places and digest(seed) == advertised.self_seed_digest:
            vector.add_self_mask(seed, listed.cohort, -1)
        elif place not in listed.places and masking.public_key(seed) == advertised.mask_key:
            for peer in listed.places:
                key = self._members[peer].advertised.mask_key
                vector.add_pair_mask(seed, key, listed.cohort, place=place, peer=peer)
        else:
            raise SumFailed("a device revealed a false share", spent=True)

    def _ask(self, steps: Mapping[int, protocol.Step], kind: type[T]) -> dict[int, T]:
        """Send each place its step, and return the answers if there are enough."""
        places = {self._members[place].node: place for place in steps}
        messages = [
            Message(protocol.pack(steps[p]), node, MessageType.QUERY) for node, p in places.items()
        ]
        answers = self._read(self.grid.send_and_receive(messages, timeout=self.timeout_s), kind)
        self._require(len(answers), self._needed)
        return {places[node]: answer for node, answer in answers.items()}

    def _read(self, replies: Iterable[Message], kind: type[T]) -> dict[int, T]:
        answers = {}
        for reply in replies:
            if reply.has_error():
                self._faults[code := reply.error.code] += 1
                if code in _LASTING or code >= Fault.NO_COLUMN:
                    self._unable.add(reply.metadata.src_node_id)
                continue
            with contextlib.suppress(Error):
                answers[reply.metadata.src_node_id] = protocol.unpack(reply.content, kind)
                self._upload_bytes += len(protocol.body(reply.content))
        return answers

    def _require(self, count: int, needed: int) -> None:
        if count < needed:
            texts = _LASTING | _PASSING
            for code, name in enumerate(self.columns, Fault.NO_COLUMN):
                texts[code] = f"lack the job's column {name!r}"
            causes = "".join(f"; {n} {texts.get(c, 'failed')}" for c, n in self._faults.items())
            fault = f"{count} devices took part, and the job needs {needed}{causes}"
            hint = _COLUMN_HINT if max(self._faults, default=0) >= Fault.NO_COLUMN else ""
            raise SumFailed(fault, hint, spent=self._spent, unable=self._unable)
