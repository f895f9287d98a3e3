"""One digest of several byte strings."""

import hashlib

import msgspec


def digest(*parts: bytes) -> bytes:
    """Return the SHA-256 of the parts. Each is framed, so no byte can move to its neighbour."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()
