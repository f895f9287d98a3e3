"""The keys that releases are sealed under: one series for devices, and one for readers.

Each revocation starts a new epoch, so a revoked member opens no later release. A member's config
holds its role's keys of every epoch, so one that is enrolled later opens the earlier releases.
The keys are derived from a root key, so a restored folder has them all.
"""

import functools

from hushfleet.access.pki.certificates import Role
from hushfleet.secagg.masking import derive


@functools.lru_cache(maxsize=8)
def through(epoch: int, role: Role, root_key: bytes) -> tuple[bytes, ...]:
    """Return a role's keys, from the first epoch to this one."""
    purpose = f"release key of a {role} in epoch ".encode()
    return tuple(derive(root_key, purpose + b"%d" % each) for each in range(epoch + 1))
