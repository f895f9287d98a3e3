"""Turning latents into records, under keys that the device makes and renews itself."""

import time
from collections.abc import Callable

from hushfleet import records
from hushfleet.access import abe, attributes, envelope, policy, signing
from hushfleet.access.bundles import DeviceBundle
from hushfleet.arrays import Floats
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.secret import SecretKey
from hushfleet.formats import Document
from hushfleet_edge.outbox import Outbox, Queued

KEY_LIFETIME_S = 30 * 86_400


class Period(Document, frozen=True):
    """The keys in use. ABE is paid for once a period, and not for each record."""

    KIND = "key period"

    began: float
    secret_key: bytes
    envelope_key: bytes


class Sealer:
    def __init__(
        self, bundle: DeviceBundle, outbox: Outbox, clock: Callable[[], float] = time.time
    ) -> None:
        self._credentials, self._charter = bundle.credentials, bundle.charter
        self._outbox, self._clock = outbox, clock
        period = outbox.load(Period)
        self._current = period and (period, SecretKey.from_bytes(period.secret_key))

    def seal(
        self, plan: Plan, latents: Floats, label_for: Callable[[str, bytes], records.Label]
    ) -> Queued:
        """Encrypt [latent, step]. `label_for` takes the device's name and the key's id."""
        period, key = self._keys(plan)
        label = label_for(self._credentials.name, key.id)
        request = key.encrypt(latents[None])
        header, body = records.wrap(label, request, period.envelope_key, self._credentials.key)
        return Queued(label.sequence, key.id, header, body)

    def _keys(self, plan: Plan) -> tuple[Period, SecretKey]:
        if self._current:
            period, key = self._current
            if key.contract == plan.contract and abs(self._clock() - period.began) < KEY_LIFETIME_S:
                return period, key
        self._current = self._renew(plan)
        return self._current

    def _renew(self, plan: Plan) -> tuple[Period, SecretKey]:
        charter, key = self._charter, SecretKey.generate(plan)
        readers = policy.either(charter.read, charter.signal)
        sealed_secret = envelope.seal(key.to_bytes(), readers, charter.public)
        openers = policy.either(attributes.COMPUTE, charter.signal)
        capsule, envelope_key = abe.encapsulate(charter.public, openers)
        evaluation = key.evaluation_keys()
        note = records.KeyNote(
            charter.device, key.id, sealed_secret, capsule, records.digest(evaluation)
        )
        period = Period(self._clock(), key.to_bytes(), envelope_key)
        self._outbox.add_key(key.id, signing.sign(note, self._credentials.key), evaluation, period)
        return period, key
