"""Blowfish, for the VQ paper. Its blocks have only 64 bits, and nothing checks for changes."""

import secrets

from Crypto.Cipher import Blowfish
from Crypto.Util.Padding import pad, unpad

_BLOCK = Blowfish.block_size


def generate() -> bytes:
    return secrets.token_bytes(16)


def encrypt(data: bytes, key: bytes) -> bytes:
    start = secrets.token_bytes(_BLOCK)
    return start + Blowfish.new(key, Blowfish.MODE_CBC, start).encrypt(pad(data, _BLOCK))


def decrypt(data: bytes, key: bytes) -> bytes:
    return unpad(Blowfish.new(key, Blowfish.MODE_CBC, data[:_BLOCK]).decrypt(data[_BLOCK:]), _BLOCK)
