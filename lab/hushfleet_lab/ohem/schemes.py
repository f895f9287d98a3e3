"""Time and size under ECC, HE, ABE, and HE inside ABE (the paper's figure 9)."""

import functools
import statistics
from collections.abc import Callable

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

import hushfleet as hf
from hushfleet.access.abe import envelope
from hushfleet_lab.findings import Row, timed
from hushfleet_lab.ohem.encrypted import POLICY, Remote

_POINT_BYTES = 32


def compare(remote: Remote, latents: Tensor, repeats: int) -> list[Row]:
    """Under CKKS, what gets decrypted is the cloud's reply. Making that is not timed."""
    rows = latents.numpy()
    curve_key = X25519PrivateKey.generate()
    plain = rows.tobytes()
    reply = remote.runner.run(remote.key.encrypt(rows))
    seal = functools.partial(hf.seal, policy=POLICY, public=remote.public)
    unseal = functools.partial(hf.unseal, key=remote.cloud_key)
    schemes: dict[str, tuple[Callable[[], bytes], Callable[[bytes], object]]] = {
        "ECC": (lambda: _ecies(plain, curve_key.public_key()), lambda c: _open(c, curve_key)),
        "ABE": (lambda: seal(plain), unseal),
        "HE": (lambda: remote.key.encrypt(rows), lambda _: remote.key.decrypt(reply)),
        "HE with ABE": (
            lambda: seal(remote.key.encrypt(rows)),
            lambda c: (unseal(c), remote.key.decrypt(reply)),
        ),
    }

    def median_ms(work: Callable[[], object]) -> float:
        return 1e3 * statistics.median(timed(work)[1] for _ in range(repeats))

    return [
        {
            "scheme": name,
            "rows": len(rows),
            "plaintext bytes": len(plain),
            "ciphertext bytes": len(made := encrypt()),
            "encrypt ms": median_ms(encrypt),
            "decrypt ms": median_ms(functools.partial(decrypt, made)),
        }
        for name, (encrypt, decrypt) in schemes.items()
    ]


def _ecies(data: bytes, public: X25519PublicKey) -> bytes:
    ephemeral = X25519PrivateKey.generate()
    point = ephemeral.public_key().public_bytes_raw()
    return point + envelope.encrypt(_derive(ephemeral.exchange(public)), data, point)


def _open(data: bytes, key: X25519PrivateKey) -> bytes:
    point, body = data[:_POINT_BYTES], data[_POINT_BYTES:]
    shared = key.exchange(X25519PublicKey.from_public_bytes(point))
    return envelope.decrypt(_derive(shared), body, point)


def _derive(shared: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, b"").derive(shared)
