"""The cloud's side of a secure sum. It relays the devices' messages, and learns their total."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from hushfleet.access import signing
from hushfleet.errors import CloudError, Error
from hushfleet.federation import masking, protocol
from hushfleet.federation.job import Fault, digest
from hushfleet.federation.protocol import Advert, Offer

T = TypeVar("T")

_FAULTS: dict[int, str] = {
    Fault.JOB_REFUSED: "refused the job",
    Fault.DATA_UNUSABLE: "could not use their data, as a column or class may not match the job",
    Fault.ALREADY_CONTRIBUTED: "had already contributed to the round",
    Fault.BUDGET_SPENT: "would exceed their privacy budget, which `privacy.budget` sets",
    Fault.NOT_FINITE: "reached values that are not finite",
}


class SumFailed(CloudError):
    def __init__(self, fault: str, *, spent: bool) -> None:
        super().__init__(fault, "Each device's own log has the details.")
        self.spent = spent  # devices have contributed, and will not do so again for this number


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
    advert: Advert


@dataclass
class SecureSum:
    """One sum, from the devices' replies to its Task."""

    grid: Grid
    authority: bytes
    minimum: int
    timeout_s: float  # for each step
    _members: list[_Member] = field(default_factory=list)
    _faults: Counter[int] = field(default_factory=Counter)
    _upload_bytes: int = 0
    _spent: bool = False

    def total(self, replies: Iterable[Message]) -> Total:
        replies = list(replies)
        self._members = members = self._cohort(self._read(replies, Offer))
        # A round that most have contributed to, before a restart, is not run again on the rest.
        self._spent = self._faults[Fault.ALREADY_CONTRIBUTED] > len(members)
        self._require(0 if self._spent else len(members), self.minimum)
        self._kind = replies[0].metadata.message_type
        self._needed = protocol.threshold(len(members), self.minimum)
        cohort = protocol.Cohort(tuple(member.offer for member in members))

        dealt = self._ask(dict.fromkeys(range(len(members)), cohort), protocol.Dealt)
        dealt = {p: d for p, d in dealt.items() if d.shares.keys() == set(range(len(members)))}
        self._require(len(dealt), self._needed)
        self._spent = True
        deliveries = {
            to: protocol.Delivered({by: d.shares[to] for by, d in dealt.items()}) for to in dealt
        }
        vector, survivors = masking.Vector(members[0].advert.layout), []
        for place, masked in sorted(self._ask(deliveries, protocol.Masked).items()):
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
        revealed = self._ask(dict.fromkeys(signed, protocol.Signatures(signed)), protocol.Revealed)
        for place in dealt:
            self._unmask(vector, place, listed, revealed)
        return Total(vector.arrays(), len(survivors), self._upload_bytes)

    def _cohort(self, offers: Mapping[int, Offer]) -> list[_Member]:
        """The largest group of distinct devices that agree on what is summed."""
        groups: dict[object, dict[str, _Member]] = {}
        for node, offer in offers.items():
            with contextlib.suppress(Error):
                peer, advert = offer.open(self.authority)
                group = groups.setdefault((advert.task, advert.layout), {})
                group[peer.name] = _Member(node, peer.public_key, offer, advert)
        return list(max(groups.values(), key=len, default={}).values())

    def _unmask(
        self,
        vector: masking.Vector,
        place: int,
        listed: protocol.SurvivorList,
        revealed: Mapping[int, protocol.Revealed],
    ) -> None:
        """Remove a survivor's self mask, or the masks that survivors share with a dropout."""
        advert = self._members[place].advert
        if place in revealed:
            seed = revealed[place].self_seed
        else:
            held = {by: reply.shares.get(place, b"") for by, reply in revealed.items()}
            shares = {by: share for by, share in held.items() if len(share) == masking.SEED_BYTES}
            seed = masking.combine(shares, self._needed)
        if place in listed.places and digest(seed) == advert.self_seed_digest:
            vector.add_self_mask(seed, listed.cohort, -1)
        elif place not in listed.places and masking.public_key(seed) == advert.mask_key:
            for peer in listed.places:
                key, sign = self._members[peer].advert.mask_key, 1 if place < peer else -1
                vector.add_pair_mask(seed, key, listed.cohort, sign)
        else:
            raise SumFailed("a device revealed a false share", spent=True)

    def _ask(self, steps: Mapping[int, protocol.Step], kind: type[T]) -> dict[int, T]:
        """Send each place its step, and return the answers if there are enough."""
        places = {self._members[place].node: place for place in steps}
        messages = [
            Message(protocol.pack(steps[p]), node, self._kind) for node, p in places.items()
        ]
        answers = self._read(self.grid.send_and_receive(messages, timeout=self.timeout_s), kind)
        self._require(len(answers), self._needed)
        return {places[node]: answer for node, answer in answers.items()}

    def _read(self, replies: Iterable[Message], kind: type[T]) -> dict[int, T]:
        answers = {}
        for reply in replies:
            if reply.has_error():
                self._faults[reply.error.code] += 1
                continue
            with contextlib.suppress(Error):
                answers[reply.metadata.src_node_id] = protocol.unpack(reply.content, kind)
                self._upload_bytes += len(protocol.body(reply.content))
        return answers

    def _require(self, count: int, needed: int) -> None:
        if count < needed:
            causes = "".join(f"; {n} {_FAULTS.get(c, 'failed')}" for c, n in self._faults.items())
            fault = f"{count} devices took part, and the job needs {needed}{causes}"
            raise SumFailed(fault, spent=self._spent)
