"""The server's end of a secure sum. It relays the devices' messages, and ends with a padded sum.

A device whose answer is malformed counts as one that did not answer.
"""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from hushfleet.access.pki import signing
from hushfleet.secagg import masking, protocol
from hushfleet.secagg.protocol import AdvertiseKeys, Offer, PaddedSum
from hushfleet.support.errors import Error, IntegrityError
from hushfleet.support.hashing import digest

T = TypeVar("T")
# A part of the protocol. It yields each node's step and the kind of answer that it expects, and is
# sent the answers by node. So several sums can wait for their devices at the same time.
Dialogue: TypeAlias = Generator[tuple[dict[int, protocol.Step], type[Any]], dict[int, Any], T]


class Ask(Protocol):
    """Sends each node its step, and returns the answers of this kind that came in time, by node."""

    def __call__(self, steps: Mapping[int, protocol.Step], kind: type[T]) -> dict[int, T]: ...


class TooFewDevices(Error):
    """Fewer devices answered a step than the sum needs."""

    def __init__(self, count: int, needed: int) -> None:
        super().__init__(f"{count} devices took part, and the job needs {needed}")


class FalseShare(IntegrityError):
    """A seed that was revealed or rebuilt is not the one that its device advertised."""


@dataclass(frozen=True)
class CohortMember:
    node: int  # the caller's number for the device
    name: str
    signing_key: bytes
    offer: Offer
    advertised: AdvertiseKeys


def choose_cohort(offers: Mapping[int, Offer], authority: bytes) -> list[CohortMember]:
    """Return the largest group of distinct devices that agree on what is being summed."""
    groups: dict[object, dict[str, CohortMember]] = {}
    for node, offer in offers.items():
        with contextlib.suppress(Error):
            peer, advertised = offer.open(authority)
            group = groups.setdefault(advertised.subject, {})
            group[peer.name] = CohortMember(
                node=node,
                name=peer.name,
                signing_key=peer.public_key,
                offer=offer,
                advertised=advertised,
            )
    return list(max(groups.values(), key=len, default={}).values())


class Aggregator:
    """One sum over one cohort."""

    def __init__(self, members: Sequence[CohortMember], *, min_cohort: int) -> None:
        self._members = members
        self._min_cohort = min_cohort
        self._needed = protocol.threshold(len(members), min_cohort)
        self._cohort = protocol.Cohort(tuple(member.offer for member in members))
        self.asked_for_inputs = False  # from then on, a device may have contributed

    def dialogue(self) -> Dialogue[PaddedSum]:
        """Take the devices through every step, and return their sum."""
        _require(len(self._members), self._min_cohort)
        dealt = yield from self._collect_shares()
        vector, survivors = yield from self._add_masked_inputs(dealt)
        signed = yield from self._collect_signatures(survivors)
        signatures = dict.fromkeys(signed, protocol.Signatures(signed))
        revealed = yield from self._ask(signatures, protocol.Unmasking)
        for place in dealt:
            self._unmask(vector, place, survivors, revealed)
        return PaddedSum(
            layout=self._members[0].advertised.layout,
            cohort=survivors.cohort,
            names=tuple(member.name for member in self._members),
            survivors=survivors.places,
            vector=vector.to_bytes(),
        )

    def _collect_shares(self) -> Dialogue[dict[int, protocol.ShareKeys]]:
        """Return the shares of each device that dealt one to every place."""
        places = range(len(self._members))
        answers = yield from self._ask(dict.fromkeys(places, self._cohort), protocol.ShareKeys)
        dealt = {by: each for by, each in answers.items() if each.shares.keys() == set(places)}
        _require(len(dealt), self._needed)
        return dealt

    def _add_masked_inputs(
        self, dealt: Mapping[int, protocol.ShareKeys]
    ) -> Dialogue[tuple[masking.Vector, protocol.SurvivorList]]:
        """Deliver the shares, and return the sum of the masked inputs and whose they are."""
        deliveries = {
            to: protocol.Delivered({by: each.shares[to] for by, each in dealt.items()})
            for to in dealt
        }
        self.asked_for_inputs = True
        inputs = yield from self._ask(deliveries, protocol.MaskedInput)
        vector = masking.Vector(self._members[0].advertised.layout)
        places = []
        for place, masked in sorted(inputs.items()):
            with contextlib.suppress(Error):
                vector.add(masked.vector)
                places.append(place)
        return vector, protocol.SurvivorList(self._cohort.digest(), tuple(places))

    def _collect_signatures(self, survivors: protocol.SurvivorList) -> Dialogue[dict[int, bytes]]:
        steps = dict.fromkeys(survivors.places, protocol.Survivors(survivors.places))
        replies = yield from self._ask(steps, protocol.Signature)
        signed = {}
        for place, reply in replies.items():
            with contextlib.suppress(Error):
                key = self._members[place].signing_key
                if signing.verify(protocol.SurvivorList, reply.signed_list, key) == survivors:
                    signed[place] = reply.signed_list
        return signed

    def _unmask(
        self,
        vector: masking.Vector,
        place: int,
        survivors: protocol.SurvivorList,
        revealed: Mapping[int, protocol.Unmasking],
    ) -> None:
        """Remove a survivor's self mask, or the masks that survivors share with a dropout."""
        if place in revealed:
            seed = revealed[place].self_seed
        else:
            held = {by: reply.shares.get(place, b"") for by, reply in revealed.items()}
            shares = {by: share for by, share in held.items() if len(share) == masking.SEED_BYTES}
            seed = masking.combine(shares, self._needed)
        advertised = self._members[place].advertised
        survived = place in survivors.places
        if survived and digest(seed) == advertised.self_seed_digest:
            vector.add_self_mask(seed, survivors.cohort, sign=-1)
        elif not survived and masking.public_key(seed) == advertised.mask_key:
            for peer in survivors.places:
                key = self._members[peer].advertised.mask_key
                vector.add_pair_mask(seed, key, survivors.cohort, place=place, peer=peer)
        else:
            raise FalseShare("a device revealed a false share")

    def _ask(self, steps: Mapping[int, protocol.Step], kind: type[T]) -> Dialogue[dict[int, T]]:
        """Send each place its step, and return the answers by place if there are enough."""
        places = {self._members[place].node: place for place in steps}
        answers = yield {node: steps[place] for node, place in places.items()}, kind
        _require(len(answers), self._needed)
        return {places[node]: answer for node, answer in answers.items()}


def run_together(
    aggregators: Sequence[Aggregator], ask: Ask
) -> tuple[list[PaddedSum], list[TooFewDevices | FalseShare]]:
    """Run the sums of disjoint cohorts in step. Return those that ended, and the rest's faults."""
    sums = []
    failures: list[TooFewDevices | FalseShare] = []
    # Each sum that is under way, and the answers to its last step.
    waiting: dict[Dialogue[PaddedSum], Any] = {each.dialogue(): None for each in aggregators}
    while True:
        asking = {}
        for dialogue, answers in waiting.items():
            try:
                asking[dialogue], kind = dialogue.send(answers)
            except StopIteration as end:
                sums.append(end.value)
            except (TooFewDevices, FalseShare) as error:
                failures.append(error)
        if not asking:
            return sums, failures
        answered = ask({n: step for steps in asking.values() for n, step in steps.items()}, kind)
        waiting = {
            dialogue: {node: answered[node] for node in steps if node in answered}
            for dialogue, steps in asking.items()
        }


def _require(count: int, needed: int) -> None:
    if count < needed:
        raise TooFewDevices(count, needed)
