"""Publishing releases, handing them out, and running them over history."""

import logging
from asyncio import to_thread
from dataclasses import dataclass

from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Credentials
from hushfleet.release import Release, misfit
from hushfleet.rollout import Rollout
from hushfleet_cloud.cluster_state import ClusterState
from hushfleet_cloud.inference.pool import Pool
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_cloud.store.values import Topic
from hushfleet_protos import releases_pb2 as pb

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReleasesService:
    credentials: Credentials
    store: Store
    cluster: ClusterState
    pool: Pool

    @allow(Role.OWNER)
    async def publish(self, signed: pb.SignedRelease, call: Call) -> pb.Published:
        release = self.credentials.from_owner(Release, signed.release)
        version = release.version
        if release.cloud_model:
            await to_thread(self.store.cloud_models.add, version, release.cloud_model)
        await to_thread(self.store.published.add_release, version, signed.release)
        log.info("release %d is published", version)
        return pb.Published()

    @allow(Role.OWNER)
    async def roll_out(self, signed: pb.SignedRollout, call: Call) -> pb.Published:
        rollout = self.credentials.from_owner(Rollout, signed.rollout)
        for version in rollout.releases:
            await to_thread(self.store.published.release, version)  # raises if it is unknown
        await to_thread(
            self.store.published.announce, Topic.ROLLOUT, rollout.version, signed.rollout
        )
        await self.cluster.refresh()
        return pb.Published()

    @allow(Role.OWNER)
    async def assign_models(self, given: pb.Assignments, call: Call) -> pb.Published:
        pairs = {(each.release, each.model) for each in given.assignments}
        await to_thread(self.store.cloud_models.assign, pairs)
        return pb.Published()

    @allow(Role.OWNER)
    async def rescore(self, request: pb.RescoreRequest, call: Call) -> pb.Rescoring:
        rescoring = await to_thread(self._rescore, request)
        self.pool.wake()
        return rescoring

    @allow(Role.OWNER, Role.DEVICE, Role.READER)
    async def fetch(self, query: pb.ReleaseQuery, call: Call) -> pb.SignedRelease:
        published = self.store.published
        version = query.version or await to_thread(published.newest_release)
        if query.cloud_model:
            version = await to_thread(self.store.cloud_models.assigned, query.cloud_model, version)
        signed = await to_thread(published.release, version)
        if call.caller.role is not Role.OWNER:
            whole = self.credentials.from_owner(Release, signed)
            part = whole.for_readers if call.caller.role is Role.READER else whole.for_devices
            signed = part or signed
        piece = signed[query.offset :][: query.limit or None]
        return pb.SignedRelease(release=piece, size=len(signed))

    @allow(Role.OWNER, Role.DEVICE, Role.READER)
    async def get_rollout(self, query: pb.RolloutQuery, call: Call) -> pb.SignedRollout:
        return pb.SignedRollout(rollout=self.cluster.rollout)

    def _rescore(self, request: pb.RescoreRequest) -> pb.Rescoring:
        def release(version: int) -> Release:
            return self.credentials.from_owner(Release, self.store.published.release(version))

        newer = release(request.release)
        in_use = self.store.tasks.releases_in_use()
        reasons = {version: misfit(newer, release(version)) for version in in_use}
        fitting = [version for version, reason in reasons.items() if not reason]
        queued = self.store.tasks.rescore(newer.version, fitting, list(request.devices))
        misfits = {version: reason for version, reason in reasons.items() if reason}
        return pb.Rescoring(queued=queued, misfits=misfits)
