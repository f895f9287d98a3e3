"""What the owner has told this device. The cloud carries it, and is not believed."""

import logging
import threading
import time
from collections.abc import Callable

import grpc
import numpy as np

from hushfleet import release
from hushfleet.access.bundles import DeviceBundle
from hushfleet.data.schema import CLIP
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet.rollout import Rollout
from hushfleet.support.errors import Error, InputError, Rejected
from hushfleet.support.formats import Document
from hushfleet.transport import PROTOCOL, Link, fetch_release
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.storage import ABFile
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_edge.uplink.renewal import try_keys
from hushfleet_edge.uplink.sealing import Sealer
from hushfleet_protos.devices_pb2 import Hello, Notice

MAX_CRASHES = 3

log = logging.getLogger(__name__)


class ReleaseTrial(Document, frozen=True):
    """Saved before a release is tried, in case it takes the process down."""

    KIND = "release trial"

    release: int = 0
    rollout: int = 0
    unfinished: int = 0


class Adopted(Document, frozen=True):
    """Kept apart from the charter, so that losing that does not open the way to an older one."""

    KIND = "adopted charter"

    certificate_key: bytes
    version: int


class ControlPlane:
    """`listen` has a thread of its own. The main thread takes up releases through `switch`."""

    def __init__(
        self, settings: DeviceSettings, enrolled: DeviceBundle, outbox: Outbox, sealer: Sealer
    ) -> None:
        lost = settings.adopted_device_policy.lost
        self.bundle, self._settings = enrolled if lost else settings.current_bundle(), settings
        self._outbox, self._sealer = outbox, sealer
        self._rollouts = ABFile(settings.state_folder / "rollout")
        self._releases = ABFile(settings.state_folder / "release")
        for twin in (settings.adopted_device_policy, self._rollouts, self._releases):
            twin.mend()
        self._rollout = self._stored_rollout()
        outbox.save(self._rollout)
        adopted, self._key = outbox.load(Adopted), enrolled.credentials.identity.public_key
        self._floor = adopted.version if adopted and adopted.certificate_key == self._key else 0
        self.may_seal = not lost and self.bundle.device_policy.version >= self._floor
        self._saved_config, self._acknowledgement = b"", b""
        if self.may_seal:
            self._saved_config = self.bundle.signed_config
            self._acknowledgement = sealer.adopt(self.bundle.device_policy)
        else:
            log.warning("the adopted charter is lost: nothing is sealed until the cloud sends it")
        self._compatible = False
        self._lock = threading.Lock()
        self._running = 0
        self._offer: tuple[Release, bytes | None] | None = None  # with its bytes, if it is new
        self._refused: tuple[int, int] | None = None  # a release, under a rollout
        if signed := self._releases.read():
            try:
                self._offer = self.bundle.credentials.from_owner(Release, signed), None
            except Error as error:
                log.warning("the stored release will be fetched again: %s", error)

    def standing(self) -> tuple[bytes, int] | None:
        """The acknowledgement and the release to report, once the cloud has taken our protocol."""
        return (self._acknowledgement, self._running) if self._compatible else None

    def listen(self, on_job: Callable[[int], None], cloud: Link) -> None:
        hello = Hello(protocol=PROTOCOL, trains=self._settings.training is not None)
        notices = cloud.devices.Attach(hello)
        try:
            notice = next(notices, None)
        except grpc.RpcError as error:
            if isinstance(cloud.translate(error), Rejected):  # it would reject every record too
                self._compatible = False
            raise
        try:
            while notice is not None:
                self._compatible = True
                self._adopt_device_policy(notice.charter)
                self._follow_rollout(notice, cloud)
                on_job(notice.job if hello.trains else 0)
                notice = next(notices, None)
        finally:
            on_job(0)

    def switch(self, fits: Callable[[Release], None]) -> tuple[Release, DeviceStage] | None:
        """The release to use from now on, if one has come, passed its trial and been stored.

        Otherwise the last one stays, in memory and on disk. `fits` may raise an objection.
        """
        if not self._offer or (self._running and not self.may_seal):
            return None
        with self._lock:
            if not self._offer:
                return None
            (offered, signed), self._offer = self._offer, None
            try:
                fits(offered)
                stage = self._tried(offered, new=bool(signed))
                if signed:
                    self._releases.write(signed)
            except Error as error:
                self._refused = offered.version, self._rollout.version
                kept = f"release {self._running} stays" if self._running else "there is no other"
                log.error("release %d is not used, and %s: %s", offered.version, kept, error)
                return None
            self._running = offered.version
        log.info("using release %d", offered.version)
        return offered, stage

    @property
    def stranded(self) -> bool:
        """Whether the only release on offer has been refused."""
        return not self._running and self._refused == (self._wanted, self._rollout.version)

    @property
    def _wanted(self) -> int:
        return self._rollout.release_for(self.bundle.credentials.name)

    def _stored_rollout(self) -> Rollout:
        """Return the newest rollout that this device has followed.

        It is kept in the state as well as in its own files, so that losing either does not open
        the way to an older one.
        """
        in_state = self._outbox.load(Rollout) or Rollout(version=0, release=0)
        saved = self._rollouts.read()
        in_files = Rollout.from_bytes(saved) if saved else in_state
        return max(in_state, in_files, key=lambda rollout: rollout.version)

    def _adopt_device_policy(self, signed: bytes) -> None:
        self.bundle = self.bundle.updated(signed)
        device_policy = self.bundle.device_policy
        if (
            signed
            and self.bundle.signed_config != self._saved_config
            and device_policy.version >= self._floor
        ):
            acknowledgement, self.may_seal = self._sealer.adopt(device_policy), True
            # The promise must outlive a restart before it is made.
            self._settings.adopted_device_policy.write(self.bundle.signed_config)
            self._outbox.save(Adopted(self._key, device_policy.version))
            self._saved_config, self._acknowledgement = self.bundle.signed_config, acknowledgement

    def _follow_rollout(self, notice: Notice, cloud: Link) -> None:
        credentials = self.bundle.credentials
        if notice.rollout:
            rollout = credentials.from_owner(Rollout, notice.rollout)
            if rollout.version > self._rollout.version:
                self._rollouts.write(rollout.to_bytes())
                self._outbox.save(rollout)
                self._rollout = rollout
        with self._lock:
            wanted = self._wanted
            if self._offer and self._offer[1] and self._offer[0].version != wanted:
                self._offer = None  # the owner has thought again
            held = self._offer[0].version if self._offer else self._running
        if wanted not in (0, held) and self._refused != (wanted, self._rollout.version):
            signed = fetch_release(cloud, wanted)
            fetched = release.verified(signed, credentials, wanted), signed
            # The stored release goes first, so that it is there to fall back on.
            while self._offer and not self._offer[1]:
                time.sleep(0.05)
            with self._lock:
                self._offer = fetched

    def _tried(self, offered: Release, *, new: bool) -> DeviceStage:
        if not new:
            return try_out(offered, with_key=False)
        trial, this = (
            self._outbox.load(ReleaseTrial) or ReleaseTrial(),
            (offered.version, self._rollout.version),
        )
        crashes = trial.unfinished if (trial.release, trial.rollout) == this else 0
        if crashes >= MAX_CRASHES:
            raise InputError(f"the agent died {crashes} times while trying it")
        self._outbox.save(ReleaseTrial(*this, crashes + 1))
        try:
            return try_out(offered, with_key=True)
        finally:
            self._outbox.save(ReleaseTrial())


def try_out(offered: Release, *, with_key: bool) -> DeviceStage:
    """Run a release on made-up windows. Real ones would let the outcome tell of the readings."""
    schema, shape = offered.job_config.data, offered.plan.contract.request.shape
    sample = np.random.default_rng(0).normal(size=(4, len(schema.channels), schema.window))
    sample[0], sample[1], sample[2] = 0, CLIP, -CLIP
    try:
        stage = DeviceStage(offered.device_stage)
        outputs = [stage(windows.astype(np.float32)) for windows in (sample, sample[:1])]
        latents, scores, _ = outputs[0]
        offered.verdicts(scores)
        offered.scaling.apply(sample[0].T)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(f"its device stage does not run: {error}") from None
    if not all(np.isfinite(part).all() for output in outputs for part in output):
        raise InputError("its device stage gives values that are not finite")
    if shape != (latents.shape[1], offered.job_config.context + offered.windows_per_request):
        raise InputError("its device stage does not fit its cloud stage")
    if with_key:
        try_keys(offered.plan)
    return stage
