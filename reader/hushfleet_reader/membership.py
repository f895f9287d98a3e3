"""A member's bundle file, kept up to date with what the owner publishes."""

import logging
import threading
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace

from hushfleet import release
from hushfleet.access.bundles import Bundle
from hushfleet.access.pki.credentials import Address
from hushfleet.support import files
from hushfleet.support.errors import IntegrityError, StorageError
from hushfleet.transport import CALL_TIMEOUT_S, Link, Transport, fetch_release
from hushfleet_protos.members_pb2 import TermsQuery
from hushfleet_protos.releases_pb2 import ReleaseQuery

B = TypeVar("B", bound=Bundle)

log = logging.getLogger(__name__)


class Membership(Generic[B]):
    """How a reader or a direct client reaches the cloud, and what it has verified from there."""

    def __init__(
        self, kind: type[B], path: Path | str, cloud: str | None, transport: Transport
    ) -> None:
        self.bundle = kind.load(path)
        self._path = Path(path).resolve()
        self._address = Address.parse(cloud) if cloud else None
        self._transport = transport
        self._renewing = threading.Lock()
        self._releases: dict[int, release.Release] = {}  # a version never changes

    def connect(self) -> Link:
        credentials = self.bundle.credentials
        moved = replace(credentials, cloud=self._address or credentials.cloud)
        return Link(moved, self._transport)

    def renew(self, cloud: Link) -> None:
        """Take any newer certificate, address or keys, and save them in the bundle's file."""
        newest = cloud.members.GetTerms(TermsQuery(), timeout=CALL_TIMEOUT_S).terms
        with self._renewing:
            renewed = self.bundle.updated(newest)
            if renewed is self.bundle:
                return
            self.bundle = renewed
            try:
                files.write(self._path, renewed.to_bytes(), replace=True)
            except StorageError as error:
                log.warning("the renewed bundle is used, but not saved: %s", error)

    def cloud_model(self, cloud: Link, name: str, base: release.Release) -> release.Release:
        """Return the version of a cloud model that answers a release's requests."""
        asked = ReleaseQuery(version=base.version, cloud_model=name)
        signed = cloud.releases.Fetch(asked, timeout=CALL_TIMEOUT_S).release
        model = self.bundle.credentials.from_owner(release.Release, signed)
        if model.cloud_model != name or release.misfit(model, base):
            raise IntegrityError(f"the cloud sent release {model.version}, which is not {name!r}")
        return model.opened(self.bundle.release_keys)

    def release(self, cloud: Link, version: int) -> release.Release:
        """Return a release that the owner has signed, downloading it the first time."""
        if version not in self._releases:
            signed = fetch_release(cloud, version)
            published = release.verified(signed, self.bundle.credentials, version)
            self._releases[version] = published.opened(self.bundle.release_keys)
        return self._releases[version]
