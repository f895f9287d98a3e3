"""The owner's word for replies that no device could check, since the model came later.

The cloud commits to the digests of such replies. The owner then evaluates a random sample of them
again, which gives the same bytes, and signs the digests. Nothing is decrypted.
"""

import math

from hushfleet.access.pki.signing import Signed
from hushfleet.support.formats import Document
from hushfleet.support.hashing import digest

DIGEST_BYTES = 20
# A sample of this size meets one of 1% of forged replies 95 times in 100.
SAMPLE = math.ceil(math.log(1 - 0.95) / math.log(1 - 0.01))


def reply_digest(
    release: int, evaluation_digest: bytes, signed_header: bytes, reply: bytes
) -> bytes:
    """Return what stands for one release's reply to one record, under some evaluation keys.

    It takes only what was signed of the header, since the cloud could write the rest in many ways.
    """
    header = Signed.from_bytes(signed_header).payload
    return digest(release.to_bytes(8), evaluation_digest, header, reply)[:DIGEST_BYTES]


class Voucher(Document, frozen=True):
    """Some replies under one key period."""

    KIND = "voucher"

    digests: frozenset[bytes]
