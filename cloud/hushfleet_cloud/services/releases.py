"""Publishing releases, and handing them out."""

import logging
from asyncio import to_thread
from dataclasses import dataclass

from hushfleet.access.bundles import Credentials
from hushfleet.access.certificates import Role
from hushfleet.release import Release
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_protos.releases_pb2 import Published, ReleaseQuery, SignedRelease

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Releases:
    credentials: Credentials
    store: Store
    presence: Presence

    @allow(Role.OWNER)
    async def publish(self, signed: SignedRelease, call: Call) -> Published:
        version = self.credentials.from_owner(Release, signed.release).version
        await to_thread(self.store.add_release, version, signed.release)
        self.presence.announce(release=version)
        log.info("release %d is published", version)
        return Published()

    @allow(Role.OWNER, Role.DEVICE, Role.READER)
    async def fetch(self, query: ReleaseQuery, call: Call) -> SignedRelease:
        return SignedRelease(release=await to_thread(self.store.release, query.version))
