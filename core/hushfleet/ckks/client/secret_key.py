"""The side that holds the key: it encrypts requests and decrypts replies."""

import functools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from tenseal import sealapi as seal

from hushfleet.ckks import wire
from hushfleet.ckks.client.plausibility import ReplyLimits
from hushfleet.ckks.client.reply_secret import ReplySecret
from hushfleet.ckks.contract import REPLY_ROOM, Contract
from hushfleet.ckks.domain import Domain
from hushfleet.ckks.plan import Plan
from hushfleet.ckks.ring import automorphisms
from hushfleet.ckks.ring.seal import Ciphertext, Plaintext, Ring
from hushfleet.support.arrays import Floats, Ints, Words
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Document


class _StoredKey(Document, frozen=True):
    KIND = "secret key"

    contract: Contract
    id: bytes
    coefficients: bytes  # each -1, 0 or 1
    half_ring_coefficients: bytes = b""  # of the secret that decrypts replies, if that is another

    def __post_init__(self) -> None:
        self.contract.check()
        degree = self.contract.parameters.degree
        half = degree // 2 if self.contract.has_reply_key else 0
        if (len(self.coefficients), len(self.half_ring_coefficients)) != (degree, half):
            raise ValueError("it does not fit its own parameters")


class SecretKey:
    """A CKKS secret key for one plan. Make one with `generate`."""

    def __init__(self, saved: _StoredKey) -> None:
        self._saved = saved
        self.id = saved.id
        self.contract = saved.contract
        self._ring_key = functools.cache(functools.partial(_RingKey, saved.coefficients))
        in_x_squared = np.zeros(len(saved.coefficients), np.uint8)
        in_x_squared[: 2 * len(saved.half_ring_coefficients) : 2] = [*saved.half_ring_coefficients]
        self._half_ring_key = functools.cache(functools.partial(_RingKey, in_x_squared.tobytes()))

    @classmethod
    def generate(cls, plan: Plan) -> Self:
        contract = plan.contract
        degree, prime = contract.parameters.degree, contract.parameters.primes[0]
        saved = _StoredKey(
            contract=contract,
            id=secrets.token_bytes(wire.KEY_ID_BYTES),
            coefficients=_new_secret(degree, prime),
            half_ring_coefficients=(
                _new_secret(degree // 2, prime) if contract.has_reply_key else b""
            ),
        )
        return cls(saved)

    @classmethod
    def from_bytes(cls, data: bytes, contract: Contract | None = None) -> Self:
        """Load a key. If someone else made it, give the contract that it must have."""
        key = cls(_StoredKey.from_bytes(data))
        return key._under(contract) if contract else key

    def for_plan(self, plan: Plan) -> Self:
        """Return this key as it decrypts the replies of a plan that was compiled within its own."""
        return self._under(plan.contract)

    def _under(self, contract: Contract) -> Self:
        saved = self._saved
        if contract.input_digest != saved.contract.input_digest:
            raise IntegrityError("the secret key is for another plan")
        return type(self)(
            _StoredKey(contract, saved.id, saved.coefficients, saved.half_ring_coefficients)
        )

    def to_bytes(self) -> bytes:
        """The secret itself, with all that `decrypt` needs. Seal it before it leaves the device."""
        return self._saved.to_bytes()

    def __repr__(self) -> str:
        return f"<SecretKey {self.id.hex()}>"

    def evaluation_keys(self) -> bytes:
        """What a `Runner` needs: only the keys that the plan uses. They decrypt nothing."""
        return b"".join(self.evaluation_key_pieces())

    def evaluation_key_pieces(self) -> Iterator[bytes]:
        """Yield `evaluation_keys` as they are made, so that only one is in memory at a time."""
        return wire.framed(wire.MessageKind.KEYS, self.contract, self.id, 0, self._key_set_body())

    def _key_set_body(self) -> Iterator[bytes]:
        parameters = self.contract.parameters
        # With the special prime as an ordinary one, evaluation keys are ordinary ciphertexts.
        ring_key = _RingKey(self._saved.coefficients, parameters.key_primes)
        yield from ring_key.packed(self._key_digits(ring_key))
        if self.contract.has_reply_key:
            reply_key = self._half_ring_key(parameters.reply_key_primes)
            yield from reply_key.packed([reply_key.switching_key(self._saved.coefficients)])

    def _key_digits(self, ring_key: "_RingKey") -> Iterator[Ciphertext]:
        """Yield each digit of each key. It is a reference, valid until the next key is made."""
        parameters = self.contract.parameters
        ring = Ring(parameters.degree, parameters.primes, parameters.special)
        generator = seal.KeyGenerator(ring.context, ring_key.key_in(ring))
        if self.contract.relinearizes:
            relinearization = seal.RelinKeys()
            generator.create_relin_keys(relinearization)
            yield from (digit.data() for digit in relinearization.data(0))
            del relinearization
        for element in self.contract.automorphisms:
            rotation = seal.GaloisKeys()
            generator.create_galois_keys([element], rotation)
            yield from (digit.data() for digit in rotation.data(rotation.get_index(element)))

    def encrypt(self, x: ArrayLike) -> bytes:
        """Encrypt up to `batch` rows, each shaped like one of the plan's samples.

        A release's plan also takes the shorter shapes of `contract.forms`, in fewer bytes.
        The request's size shows which shape it has, and nothing else of x.
        """
        rows, form = self._checked(x)
        contract = self.contract.forms[form]
        request = contract.request
        # Spare lanes repeat rows, which keeps them in range. Index -1, a spare position, is zero.
        lanes = np.resize(rows, (wire.groups(contract, len(rows)), contract.lanes, rows.shape[1]))
        padded = np.pad(lanes, ((0, 0), (0, 0), (0, 1)))
        contents = request.packing.contents(contract.positions)
        slots = (group.T[held].ravel() for group in padded for held in contents)

        ring_key = self._ring_key(contract.parameters.primes)
        images = contract.parameters.degree // request.period if request.period else 1
        ciphertexts = (ring_key.encrypted(vector, request.scale / images) for vector in slots)
        body = ring_key.packed(ciphertexts, request.period)
        kind = wire.MessageKind.REQUEST
        return wire.frame(kind, self.contract, self.id, len(rows), *body, form=form)

    def decrypt(self, reply: bytes, *, limits: ReplyLimits | None = None) -> Floats:
        """Return the outputs, rounded to the plan's precision, or raise if the reply is damaged.

        limits: what a reply must keep within, if it or its request or keys had no checksum.

        Whoever chose the reply can learn the key from the result. Never pass it back to the cloud.
        """
        message = wire.parse(wire.MessageKind.REPLY, self.contract, reply, self.id)
        contract = self.contract.forms[message.form]
        reply_spec = contract.reply
        ciphertexts = zip(*wire.unpack_reply(self.contract, message), strict=True)
        powers, entries, places = _reply_places(contract)
        secret = self._reply_secret
        blocks = np.array([secret.decrypted(each, reply_spec.bits, powers) for each in ciphertexts])
        slots = np.fft.rfft(blocks, 2 * powers.shape[1]).real[..., entries]
        by_place = slots.reshape(wire.groups(contract, message.rows), -1, contract.lanes)
        by_place = by_place * (REPLY_ROOM * contract.capacity)
        answers = by_place[:, places]
        if not message.verified:
            limits = limits or ReplyLimits.of_contract(contract)
            limits.check(answers, spare=np.delete(by_place, places, axis=1))
        values = answers.swapaxes(1, 2).reshape(-1, *reply_spec.shape)[: message.rows]
        rounded = np.asarray(np.rint(values / reply_spec.step) * reply_spec.step)
        return reply_spec.finish(rounded) if reply_spec.finish else rounded

    def _checked(self, x: ArrayLike) -> tuple[Floats, int]:
        """Return the input as [row, value], and its form. Raise if the plan does not take it."""
        shapes = [form.request.shape for form in self.contract.forms]
        batch = self.contract.batch
        try:
            x = x.detach() if hasattr(x, "detach") else x  # a torch tensor may carry a gradient
            rows = np.asarray(x).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError, RuntimeError):
            raise InputError("the input is not an array of real numbers") from None
        if rows.ndim == 0 or rows.shape[1:] not in shapes or not 1 <= len(rows) <= batch:
            raise InputError(
                f"the input has shape {rows.shape}, but the plan takes 1 to {batch} rows of "
                f"shape {' or '.join(map(str, shapes))}"
            )
        form = shapes.index(rows.shape[1:])
        _check_domain(rows, self.contract.forms[form].request.domain)
        return rows.reshape(len(rows), -1), form

    @functools.cached_property
    def _reply_secret(self) -> ReplySecret:
        saved = self._saved
        is_halved = self.contract.reply.half_ring
        return ReplySecret(saved.half_ring_coefficients if is_halved else saved.coefficients)


@functools.lru_cache(maxsize=16)
def _reply_places(contract: Contract) -> tuple[Ints, Ints, Ints]:
    """Return the places of a reply's blocks, of their slots in a spectrum, and of its answers."""
    reply = contract.reply
    powers = reply.packing.powers(contract.parameters.degree, contract.lanes) >> reply.half_ring
    degree = powers.shape[1]  # of the small ring that a block lives in
    roots = automorphisms.slot_roots(degree)
    return powers, np.minimum(roots, 2 * degree - roots), reply.packing.layout.places


def _check_domain(rows: Floats, domain: Domain) -> None:
    """Raise unless every row is in the domain. Errors end up in logs, so they name no value."""
    flat = rows.reshape(len(rows), -1)
    if (outside := ~((flat >= domain.lows) & (flat <= domain.highs))).any():
        _, value = np.argwhere(outside)[0]
        raise InputError(
            f"the input at {np.argwhere(outside.reshape(rows.shape))[0].tolist()} is not a finite "
            f"number in the plan's range for it, [{domain.lows[value]:g}, {domain.highs[value]:g}]",
            "Clip it, or compile with a wider input_range.",
        )
    if (far := domain.distances(flat) > 1).any():
        raise InputError(
            f"row {far.argmax()} of the input is far from all of the plan's samples",
            "Compile with samples like it, or with an input_range, all of which is then accepted.",
        )


def _new_secret(degree: int, prime: int) -> bytes:
    """Have SEAL draw a secret, and return its coefficients."""
    ring = Ring(degree, [prime])
    key = seal.KeyGenerator(ring.context).secret_key()
    [[residues]] = ring.from_ntt(ring.view(key.data())[:, :1])
    return np.where(residues > 1, -1, residues.astype(np.int8)).tobytes()


class _RingKey:
    """The secret key in SEAL, under one list of primes."""

    def __init__(self, coefficients: bytes, primes: tuple[int, ...]) -> None:
        self.ring = ring = Ring(len(coefficients), primes)
        residues = np.frombuffer(coefficients, np.int8) % np.c_[[*primes]]
        [self._residues] = ring.to_ntt(residues[None].astype(np.uint64))
        key = self.key_in(ring)
        self._encryptor = seal.Encryptor(ring.context, key)
        self._decryptor = seal.Decryptor(ring.context, key)

    def key_in(self, ring: Ring) -> Any:
        """Return this key as a SEAL object of another ring, whose primes begin with the same."""
        key = seal.KeyGenerator(ring.context).secret_key()
        ring.view(key.data())[0, : len(self._residues)] = self._residues
        return key

    def encrypted(self, slots: Floats, scale: float) -> Ciphertext:
        return self._encrypted(self.ring.encode(slots, scale))

    def switching_key(self, other: bytes) -> Ciphertext:
        """Encrypt another secret times the last of two primes, which is zero modulo that one."""
        prime, special = self.ring.primes
        residues = np.zeros((1, 2, len(other)), np.uint64)
        residues[0, 0] = np.frombuffer(other, np.int8) * np.int64(special) % prime
        plaintext = self.ring.encode(np.zeros(1), scale=1)
        self.ring.view(plaintext)[:] = self.ring.to_ntt(residues)
        return self._encrypted(plaintext)

    def _encrypted(self, plaintext: Plaintext) -> Ciphertext:
        ciphertext = seal.Ciphertext()
        self._encryptor.encrypt_symmetric(plaintext, ciphertext)
        return ciphertext

    def decrypted(self, ciphertext: Ciphertext) -> Words:
        plaintext = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plaintext)
        residues: Words = self.ring.view(plaintext)[0]
        return residues

    def packed(self, ciphertexts: Iterable[Ciphertext], period: int = 0) -> Iterator[bytes]:
        """Yield a message's body: fresh ciphertexts, with a seed for their uniform parts."""
        seed = secrets.token_bytes(wire.SEED_BYTES)
        yield seed
        for index, ciphertext in enumerate(ciphertexts):
            yield wire.pack_fresh(self._seeded(ciphertext, seed, index), self.ring.primes, period)

    def _seeded(self, ciphertext: Ciphertext, seed: bytes, index: int) -> Words:
        """Swap SEAL's uniform part a for the seed's a', and return the part that goes with it.

        SEAL gives (m + e - a s, a). Decrypting (m + e - a s, a - a') leaves m + e - a' s.
        """
        primes = self.ring.primes
        uniform = self.ring.view(ciphertext)[1]
        seeded = np.empty_like(uniform)
        wire.expand(seed, index, primes, seeded)
        uniform -= seeded
        np.minimum(uniform, uniform + np.array(primes, np.uint64)[:, None], out=uniform)
        return self.decrypted(ciphertext)
