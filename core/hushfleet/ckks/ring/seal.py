"""SEAL's ring arithmetic, with its polynomials visible to NumPy.

SEAL's own notion of scale is not used: every object carries 1, and the plan holds the true scales.
"""

import ctypes
import math
import os
import struct
import tempfile
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tenseal
from numpy.typing import NDArray
from tenseal import sealapi as seal

from hushfleet.ckks.ring.parameters import MAX_PRIME_BITS, next_prime
from hushfleet.support.arrays import Words
from hushfleet.support.errors import Error

Ciphertext: TypeAlias = Any
Plaintext: TypeAlias = Any

# `_words` follows pointers, which is safe only in the version whose layout is known.
_VERSION = "0.3.18"
_UNSUPPORTED = "this build of TenSEAL is not supported", f"Install the tenseal {_VERSION} wheel."


class Ring:
    """Polynomials modulo X^degree + 1 and the first `level` of the primes."""

    def __init__(
        self, degree: int, primes: Sequence[int], special: int | None = None, *, levels: bool = True
    ) -> None:
        """Without `levels` it has only the one with every prime, which takes far less memory."""
        if tenseal.__version__ != _VERSION:
            raise Error(*_UNSUPPORTED)
        self.degree = degree
        self.primes = tuple(primes)
        # SEAL sets its last prime aside for key switching, so it needs one even where no key is.
        last = special or next_prime(degree, MAX_PRIME_BITS, primes)
        settings = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(degree)
        settings.set_coeff_modulus([seal.Modulus(q) for q in (*primes, last)])
        # `Parameters` enforces a stricter limit than SEAL's, which would also count that spare.
        self.context = seal.SEALContext(settings, levels, seal.SEC_LEVEL_TYPE.NONE)
        self.evaluator = seal.Evaluator(self.context)
        self._encoder = seal.CKKSEncoder(self.context)

        self.level_ids = {}
        data = self.context.first_context_data()
        for level in range(len(primes), 0, -1) if levels else [len(primes)]:
            self.level_ids[level] = data.parms_id()
            data = data.next_context_data()

        self._transformed = self.blank(2, min(self.level_ids), transformed=False)
        self.view(self._transformed)[:] = 1
        self.evaluator.transform_to_ntt_inplace(self._transformed)

    def blank(self, parts: int, level: int, *, transformed: bool = True) -> Ciphertext:
        """A ciphertext to be filled through its view, in NTT form or as coefficients."""
        ciphertext = seal.Ciphertext()
        if transformed:  # the binding cannot set that flag, so copy it
            self.evaluator.negate(self._transformed, ciphertext)
        ciphertext.resize(self.context, self.level_ids[level], parts)
        return ciphertext

    def view(self, polynomials: Ciphertext | Plaintext) -> Words:
        """The object's own memory as [part, prime, degree], valid until SEAL next changes it."""
        parts = polynomials.size() if isinstance(polynomials, seal.Ciphertext) else 1
        return _words(polynomials).reshape(parts, -1, self.degree)

    def encode(self, slots: NDArray[Any], scale: float, level: int) -> Plaintext:
        plaintext = seal.Plaintext()
        self._encoder.encode((slots * scale).tolist(), self.level_ids[level], 1.0, plaintext)
        return plaintext

    def zero(self, level: int, drops: int) -> Ciphertext:
        """Zero, up to a rounding error, even after `drops` rescalings. SEAL refuses a true zero."""
        ciphertext = self.blank(2, level)
        divisor = math.prod(self.primes[level - drops : level])
        first, second = self.view(ciphertext)
        first[:] = 0
        second[:] = [[divisor % q] for q in self.primes[:level]]
        return ciphertext

    def lowered(self, ciphertext: Ciphertext, level: int) -> Ciphertext:
        """The same value under fewer primes."""
        if ciphertext.coeff_modulus_size() == level:
            return ciphertext
        result = seal.Ciphertext()
        self.evaluator.mod_switch_to(ciphertext, self.level_ids[level], result)
        return result

    def to_coefficients(self, residues: Words) -> Words:
        """Undo the NTT of one polynomial, given as [prime, degree]."""
        carrier = self.blank(2, len(residues))
        self.view(carrier)[0] = residues
        self.view(carrier)[1] = 1
        self.evaluator.transform_from_ntt_inplace(carrier)
        return np.asarray(self.view(carrier)[0])

    def galois_element(self, step: int) -> int:
        """The automorphism X -> X^element that rotates the slots left by `step`."""
        return pow(3, step, 2 * self.degree)

    def blank_keys(self, kind: Any, names: Sequence[int]) -> Any:
        """RelinKeys for these powers, or GaloisKeys for these elements, to fill by `key_digits`.

        The binding can only load such an object, so this writes SEAL's format around zeros.
        """
        keys = kind()
        present = {kind.get_index(name) for name in names}
        if not present:
            return keys
        key_id = struct.pack("<4Q", *self.context.key_parms_id())
        rows = len(self.primes) + 1
        words = 2 * rows * self.degree
        slots = max(present) + 1
        # In NTT form, its parts, degree and primes, a scale of 1, and no correction factor.
        shape = struct.pack("<?QQQdQ", True, 2, self.degree, rows, 1.0, 1)
        zeros = 8 * words
        digit = _framed(key_id + shape + _framed(struct.pack("<Q", words), zeros), zeros)
        size = 8 * slots + len(present) * len(self.primes) * (len(digit) + zeros)
        try:
            with tempfile.NamedTemporaryFile() as file:
                file.write(_framed(key_id + struct.pack("<Q", slots), size))
                for digits in (len(self.primes) * (slot in present) for slot in range(slots)):
                    file.write(struct.pack("<Q", digits))
                    for _ in range(digits):
                        file.write(digit)
                        file.seek(zeros, os.SEEK_CUR)  # a hole, which takes no room
                file.truncate()
                keys.load(self.context, file.name)
        except OSError as error:
            raise Error(
                f"cannot make room for evaluation keys: {error}", "Set TMPDIR to a writable folder."
            ) from None
        except (RuntimeError, ValueError):
            raise Error(*_UNSUPPORTED) from None
        return keys

    def key_digits(
        self, steps: Sequence[int], relinearization: Any, rotation: Any
    ) -> list[Ciphertext]:
        """The ciphertexts that the keys are made of, in the order in which they travel."""
        # `data` gives references, which live as long as the keys do. `key` would give copies.
        keys = [relinearization.data(0)] if relinearization.size() else []
        keys += [rotation.data(rotation.get_index(self.galois_element(step))) for step in steps]
        return [digit.data() for key in keys for digit in key]


def slot_roots(degree: int) -> NDArray[np.int64]:
    """For each slot, the k such that it holds the polynomial's value at exp(i pi k / degree)."""
    powers = np.ones(1, np.int64)
    while len(powers) < degree // 2:
        powers = np.concatenate([powers, powers * pow(3, len(powers), 2 * degree) % (2 * degree)])
    return powers


def _framed(start: bytes, more: int) -> bytes:
    """SEAL 4's header, and the start of an uncompressed object that has `more` bytes to come."""
    return struct.pack("<HBBBBHQ", 0xA15E, 16, 4, 3, 0, 0, 16 + len(start) + more) + start


class _DynArray(ctypes.Structure):
    _fields_ = (
        ("pool", ctypes.c_void_p * 2),
        ("capacity", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
    )


def _words(owner: Ciphertext | Plaintext) -> Words:
    """Share SEAL's array with NumPy. The binding's only other way is a compressed file."""
    array = owner.dyn_array()
    # A pybind11 object keeps the address of its C++ value right after the Python header.
    address = ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
    layout = _DynArray.from_address(address)
    if (layout.capacity, layout.size) != (array.capacity(), array.size()) or not layout.data:
        raise Error(*_UNSUPPORTED)
    memory = (ctypes.c_uint64 * layout.size).from_address(layout.data)
    if memory[0] != owner[0]:  # nothing is written until SEAL agrees that this is its array
        raise Error(*_UNSUPPORTED)
    memory.owner = owner
    return np.frombuffer(memory, np.uint64)
