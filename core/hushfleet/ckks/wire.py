"""Requests, replies and evaluation keys as bytes. All checking happens here, before SEAL.

    header   "HFCK", version, kind, the contract's digest, the key's id, rows
    flags    one byte: twice the form's number, plus one if it is verified. See `CkksMessage`.
    request  seed, then each ciphertext's first part or its mean, bit-packed prime by prime
    keys     seed, then the first part of each digit of each key
             and, for replies in the half ring, the same again for their key
    reply    for each part, every ciphertext's fractions; of the first part, only the answers
    checksum a CRC-32 of all that comes before. Later versions must end in the same way.

Version 1 has no flags and no checksum. It is read, and never written.

The second part of a fresh ciphertext is uniform, so it travels as a seed for AES in counter mode.

A request with a period sends less of its first part too. Its slots are real and repeat, so its
plaintext m is fixed by a group G of automorphisms: conjugation, and rotations by the period. The
sender encrypts m / |G| as (b, a), and sends the mean of b's images under G. That has only as many
distinct residues as the period has slots. The runner adds up the images of (mean, a) under G.

- It is correct, because the images of the mean add up to the same as those of b. So the runner has
  the sum of the images of (b, a), which decrypts to m and a sum of |G| errors.
- It is as secure as (b, a), because anyone who had (b, a) could work out what is sent. The secret,
  the error and a are still drawn from the whole ring, and nothing is encrypted in the subring.
  The keys for G are evaluation keys like any other.

A reply in the half ring sends only the even coefficients of its second part. The runner rescales
it to the first prime, and switches it from the secret s to a second one, t(X^2), that has half as
many coefficients (Gentry, Halevi, Peikert and Smart, SCN 2012).

- It is correct, because its answers lie at even powers of X, and the even coefficients of
  c0 + c1 t(X^2) depend on no odd one of c1.
- Its key encrypts s under t(X^2), modulo the first and special primes alone. Its even and its odd
  coefficients are two ordinary samples under t, in the ring of half the degree. A contract is
  refused unless those two primes are as secure at that degree as its parameters are at theirs.
  The secret t is drawn apart from s, and nothing else is encrypted under it.
"""

import enum
import functools
import itertools
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from hushfleet.ckks.contract import Contract
from hushfleet.ckks.ring import automorphisms, bits, modulus_switching
from hushfleet.support.arrays import Words
from hushfleet.support.errors import InputError, IntegrityError, UpgradeNeeded

MAGIC = b"HFCK"
VERSION = 2
SEED_BYTES, KEY_ID_BYTES = 32, 16
_HEADER = struct.Struct(f"<4sBB16s{KEY_ID_BYTES}sI")
_CHECKSUM_BYTES = 4
_FRAME_BYTES = _HEADER.size + 1 + _CHECKSUM_BYTES


class MessageKind(enum.IntEnum):
    REQUEST = 1
    REPLY = 2
    KEYS = 3


_NAMES = {
    MessageKind.REQUEST: "request",
    MessageKind.REPLY: "reply",
    MessageKind.KEYS: "set of evaluation keys",
}


@dataclass(frozen=True)
class CkksMessage:
    key_id: bytes
    rows: int
    body: memoryview
    verified: bool  # checksums covered it, and every message that it was computed from
    form: int  # an index into the contract's `forms`


def frame(
    kind: MessageKind,
    contract: Contract,
    key_id: bytes,
    rows: int,
    *body: bytes,
    verified: bool = True,
    form: int = 0,
) -> bytes:
    """Put a header and a checksum around the parts of a body."""
    return b"".join(framed(kind, contract, key_id, rows, body, flags=2 * form + verified))


def framed(
    kind: MessageKind,
    contract: Contract,
    key_id: bytes,
    rows: int,
    body: Iterable[bytes],
    flags: int = 1,
) -> Iterator[bytes]:
    """Yield the same message in pieces, for a body that is still being made."""
    header = _HEADER.pack(MAGIC, VERSION, kind, _named(kind, contract), key_id, rows)
    crc = 0
    for part in itertools.chain([header, bytes([flags])], body):
        crc = zlib.crc32(part, crc)
        yield part
    yield crc.to_bytes(_CHECKSUM_BYTES)


def parse(
    kind: MessageKind, contract: Contract, data: bytes, key_id: bytes | None = None
) -> CkksMessage:
    """Check a message of either version, and return it in today's form."""
    what = _NAMES[kind]
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"a {what} is bytes, not {type(data).__name__}")
    if len(data) < _HEADER.size or data[:4] != MAGIC or data[5] != kind:
        raise IntegrityError(f"these bytes are not a {what}")
    _, version, _, digest, found_id, rows = _HEADER.unpack_from(data)
    flags = data[_HEADER.size] if version != 1 and len(data) > _HEADER.size else 0
    form, verified = divmod(flags, 2)
    size = _size(kind, contract, min(form, contract.request.halvings), rows)
    body = _unframed(memoryview(data), version, what, size)
    if digest != _named(kind, contract):
        raise IntegrityError(f"the {what} was made for another plan")
    if key_id not in (None, found_id):
        raise IntegrityError(f"the {what} is for key {found_id.hex()}, not {key_id.hex()}")
    if not (rows == 0 if kind is MessageKind.KEYS else 1 <= rows <= contract.batch):
        raise IntegrityError(f"the {what} claims {rows} rows, with a batch of {contract.batch}")
    if form > contract.request.halvings:
        raise IntegrityError(f"the {what} claims a length that its plan does not take")
    if missing := size - _FRAME_BYTES - len(body):
        raise IntegrityError(
            f"the {what} has {len(data):,} bytes, and should have {len(data) + missing:,}"
        )
    return CkksMessage(key_id=found_id, rows=rows, body=body, verified=bool(verified), form=form)


def _named(kind: MessageKind, contract: Contract) -> bytes:
    """Return the digest that a message of this kind has in its header."""
    return contract.digest if kind is MessageKind.REPLY else contract.input_digest


@functools.lru_cache(maxsize=64)
def _size(kind: MessageKind, contract: Contract, form: int, rows: int) -> int:
    if kind is MessageKind.KEYS:
        return keys_size(contract)
    return (request_size if kind is MessageKind.REQUEST else reply_size)(contract.forms[form], rows)


def _unframed(data: memoryview, version: int, what: str, size: int) -> memoryview:
    """Return the body, once its version and its checksum are seen to be right.

    Damage cannot make version 2 pass for version 1: the numbers differ in two bits, and the
    message would be five bytes too long.
    """
    if version == 1:
        return data[_HEADER.size :]
    if zlib.crc32(data[:-_CHECKSUM_BYTES]) != int.from_bytes(data[-_CHECKSUM_BYTES:]):
        length = f", and it has {len(data):,} bytes where it should have {size:,}"
        raise IntegrityError(
            f"the {what} is damaged: its checksum is wrong{length if len(data) != size else ''}"
        )
    if version != VERSION:
        raise UpgradeNeeded(
            f"the {what} has format {version}, and this Hushfleet reads up to {VERSION}"
        )
    return data[_HEADER.size + 1 : -_CHECKSUM_BYTES]


def key_id_of(data: bytes) -> bytes:
    """Return the id of the key that a message claims to be for. Nothing else is checked."""
    if len(data) < _HEADER.size or data[:4] != MAGIC:
        raise IntegrityError("these bytes are not a CKKS message")
    return bytes(_HEADER.unpack_from(data)[4])


def groups(contract: Contract, rows: int) -> int:
    """Return how many groups of ciphertexts these rows take, at a row to a lane."""
    return -(-rows // contract.lanes)


def polynomial_size(degree: int, primes: Sequence[int]) -> int:
    return sum(bits.packed_size(degree, q.bit_length()) for q in primes)


def request_size(contract: Contract, rows: int) -> int:
    count = groups(contract, rows) * contract.request_ciphertexts
    parameters = contract.parameters
    each = polynomial_size(contract.request.period or parameters.degree, parameters.primes)
    return _FRAME_BYTES + SEED_BYTES + count * each


def keys_size(contract: Contract) -> int:
    parameters = contract.parameters
    size = _FRAME_BYTES + reply_key_start(contract)
    if contract.has_reply_key:
        size += SEED_BYTES + polynomial_size(parameters.degree, parameters.reply_key_primes)
    return size


def reply_key_start(contract: Contract) -> int:
    """Return where, in the body of a key set, the keys for the whole ring end."""
    parameters = contract.parameters
    count = (len(contract.automorphisms) + contract.relinearizes) * len(parameters.primes)
    return SEED_BYTES + count * polynomial_size(parameters.degree, parameters.key_primes)


def reply_size(contract: Contract, rows: int) -> int:
    return _FRAME_BYTES + sum(
        bits.packed_size(math.prod(shape), width)
        for shape, kept in _reply_parts(contract, rows)
        for width in modulus_switching.limb_widths(kept)
    )


def pack_fresh(first_part: Words, primes: Sequence[int], period: int = 0) -> bytes:
    """Return what travels of a request's or a key set's ciphertext, from [prime, degree]."""
    rows = automorphisms.to_subring(first_part, primes, period) if period else first_part
    return b"".join(bits.pack(row, q.bit_length()) for row, q in zip(rows, primes, strict=True))


def unpack_fresh(
    body: memoryview, index: int, primes: Sequence[int], out: Words, period: int = 0
) -> None:
    """Fill [part, prime, degree] with a request's or a key set's ciphertext of this index."""
    degree = out.shape[2]
    count = period or degree
    sent = out[0, :, :count]
    for row, packed, q in zip(sent, packed_rows(body, index, primes, count), primes, strict=True):
        row[:] = bits.unpack(packed, count, q.bit_length())
        check_residues(row, q)
    if period:
        out[0] = automorphisms.from_subring(sent, degree)
    expand(bytes(body[:SEED_BYTES]), index, primes, out[1])


def packed_rows(
    body: memoryview, index: int, primes: Sequence[int], count: int
) -> Iterator[memoryview]:
    """Yield, for each prime, the bytes that hold `count` residues of a ciphertext's first part."""
    start = SEED_BYTES + index * polynomial_size(count, primes)
    for q in primes:
        end = start + bits.packed_size(count, q.bit_length())
        yield body[start:end]
        start = end


def check_residues(row: Words, q: int) -> None:
    if row.max() >= q:
        raise IntegrityError("a ciphertext is damaged: a residue exceeds its prime")


def expand(seed: bytes, index: int, primes: Sequence[int], out: Words) -> None:
    """Fill [prime, degree] with exactly uniform residues, by rejection."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(struct.pack(">QQ", index, 0))).encryptor()
    zeros = memoryview(bytes(out[0].nbytes))

    def draw(into: Words, q: int) -> Words:
        words = np.frombuffer(stream.update(zeros[: into.nbytes]), "<u8")
        np.bitwise_and(words, np.uint64(2 ** q.bit_length() - 1), out=into)
        return into

    for row, q in zip(out, primes, strict=True):
        rejected = (draw(row, q) >= q).nonzero()[0]
        while len(rejected):
            row[rejected] = draw(row[rejected], q)
            rejected = rejected[row[rejected] >= q]


def pack_reply(contract: Contract, parts: Iterable[modulus_switching.Fractions]) -> list[bytes]:
    return [
        bits.pack(limb.ravel(), width)
        for fractions, kept in zip(parts, contract.reply.bits, strict=True)
        for limb, width in zip(
            modulus_switching.to_limbs(fractions, kept),
            modulus_switching.limb_widths(kept),
            strict=True,
        )
    ]


def unpack_reply(contract: Contract, message: CkksMessage) -> list[modulus_switching.Fractions]:
    """Return [ciphertext, fraction] for each part."""
    body = message.body
    parts = []
    for shape, kept in _reply_parts(contract.forms[message.form], message.rows):
        limbs = []
        for width in modulus_switching.limb_widths(kept):
            size = bits.packed_size(math.prod(shape), width)
            limbs.append(bits.unpack(body[:size], math.prod(shape), width))
            body = body[size:]
        parts.append(modulus_switching.from_limbs(limbs).reshape(shape))
    return parts


def _reply_parts(contract: Contract, rows: int) -> list[tuple[tuple[int, int], int]]:
    """For each part of a reply: its shape as [ciphertext, fraction], and a fraction's bits."""
    output_packing = contract.reply.packing
    degree = contract.parameters.degree >> contract.reply.half_ring
    answers = (
        min(output_packing.stack, output_packing.count) * output_packing.block * contract.lanes
    )
    count = groups(contract, rows) * output_packing.ciphertexts
    return [((count, degree if i else answers), kept) for i, kept in enumerate(contract.reply.bits)]
